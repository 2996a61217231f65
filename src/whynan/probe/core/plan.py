"""The experiments, in order, under a time budget."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import Callable, TypeVar

from . import fixes
from .breakage import Kind, explain
from .facts import FINITE, NONFINITE, NOT_RUN, REPLAY, RESET_STATE, WITHOUT_SAMPLES, Experiment, Facts, Fix
from .lab import AsItWas, Batch, Change, Lab, NotRun, Outcome, ResetState, Widen, WithoutSamples
from .origin import Origin, find_origin
from .trace import SIXTEEN_BIT, Role
from .verdict import decide

T = TypeVar("T")
_MOST_SAMPLES_TESTED_ALONE = 64


class Investigation:
    """`announce` is told of each experiment before it starts, so what is known can be saved: one may crash."""

    def __init__(self, lab: Lab, facts: Facts, budget_seconds: float, announce: Callable[[str], None]) -> None:
        self.lab = lab
        self.facts = facts
        self._announce = announce
        self._outcomes: dict[Change, Outcome] = {}
        lab.deadline = time.monotonic() + budget_seconds

    def run(self) -> None:
        self._trace()
        self._replay()
        origin = self.facts.origin
        if origin is not None:
            self._test_state(origin)
            self._widen(origin)
            self._find_samples(origin)
        self._try_fixes()

    def do(self, activity: str, action: Callable[[], T]) -> T:
        if time.monotonic() >= self.lab.deadline:
            raise NotRun("the time budget ran out")
        self._announce(activity)
        return action()

    def attempt(self, activity: str, change: Change) -> Outcome:
        if change not in self._outcomes:
            self._outcomes[change] = self.do(activity, lambda: self.lab.attempt(change))
        return self._outcomes[change]

    def experiment(self, name: str, activity: str, change: Change, lead: str = "") -> Outcome | None:
        try:
            outcome = self.attempt(activity, change)
        except NotRun as reason:
            self.record(name, NOT_RUN, str(reason))
            return None
        self.record(name, FINITE if outcome.finite else NONFINITE, lead + outcome.detail)
        return outcome

    def record(self, name: str, outcome: str, detail: str) -> None:
        self.facts.experiments.append(Experiment(name, outcome, detail))

    def _trace(self) -> None:
        try:
            trace = self.do("tracing the step op by op", self.lab.trace)
        except NotRun as reason:
            self.record("trace", NOT_RUN, str(reason))
            return
        if trace.symptom is not None:
            self.facts.origin = find_origin(trace.symptom)
            self.facts.breakage = explain(self.facts.origin)

    def _replay(self) -> None:
        outcome = self.experiment(REPLAY, "replaying the step", AsItWas())
        seen = self.facts.sighting.loss
        if outcome is None or outcome.loss is None or seen is None:
            return
        if math.isfinite(seen) and not math.isclose(seen, outcome.loss, rel_tol=0.02, abs_tol=1e-6):
            self.facts.sighting = replace(self.facts.sighting, approximate=True)

    def _test_state(self, origin: Origin) -> None:
        bad_state = origin.given is not None and origin.given.role in (Role.WEIGHT, Role.BUFFER, Role.SLOT)
        if bad_state or (self.facts.breakage and self.facts.breakage.kind is Kind.UNINITIALISED):
            self.experiment(RESET_STATE, "replaying with finite state", ResetState())

    def _widen(self, origin: Origin) -> None:
        if self.facts.breakage is None or self.facts.breakage.kind is Kind.UNINITIALISED:
            return
        for dtype in ("float32", "float64") if origin.value.dtype in SIXTEEN_BIT else ("float64",):
            outcome = self.experiment(dtype, f"replaying in {dtype}", Widen(dtype))
            if outcome and outcome.finite:
                self.facts.wide_loss = outcome.loss
                return

    def _find_samples(self, origin: Origin) -> None:
        if origin.given is not None and origin.given.role is not Role.BATCH:
            return
        try:
            self.facts.batch = batch = self.do("looking at the batch", self.lab.batch)
            if decide(self.facts).cause in ("divergence", "state") or not batch.size:
                return
            self._test_samples(origin, batch)
        except NotRun as reason:
            self.record(WITHOUT_SAMPLES, NOT_RUN, str(reason))

    def _test_samples(self, origin: Origin, batch: Batch) -> None:
        breakage = self.facts.breakage
        from_data = breakage is None or (breakage.uses_batch and not breakage.uses_weights)
        guesses = [guess for guess in _sample_guesses(origin, batch) if guess]
        if from_data and (batch.size == 1 or (guesses and len(guesses[0]) == batch.size)):
            self.facts.samples = list(range(batch.size))
            raise NotRun("the batch has no other sample")
        if breakage is None and guesses:
            self.facts.samples = guesses[0]
        guesses = [guess for guess in guesses if len(guess) < batch.size]
        guilty = next((guess for guess in guesses if self._is_sound_without(guess)), None)
        if guilty is None and from_data and 1 < batch.size <= _MOST_SAMPLES_TESTED_ALONE:
            everyone = range(batch.size)
            failing = [i for i in everyone if not self._is_sound_without([j for j in everyone if j != i])]
            if 0 < len(failing) < batch.size and self._is_sound_without(failing):
                guilty = failing
        tested = guilty or next(iter(guesses), None)
        if tested:
            self.facts.samples = guilty or self.facts.samples
            self.experiment(WITHOUT_SAMPLES, "", WithoutSamples(tuple(tested)), f"{len(tested)} of {batch.size} out; ")

    def _is_sound_without(self, samples: list[int]) -> bool:
        return self.attempt("replaying without suspect samples", WithoutSamples(tuple(samples))).finite

    def _try_fixes(self) -> None:
        cause = decide(self.facts).cause
        found = self.facts.fixes
        for ladder in fixes.ladders(cause, self.facts):
            fix = self._climb(ladder)
            if fix is not None:
                found.append(fix)
        found += fixes.untried(cause, self.facts)
        found.sort(key=lambda fix: (not fix.verified, fix.tried))

    def _climb(self, ladder: list[Change]) -> Fix | None:
        first = None
        for change in ladder:
            advice = self.lab.advise(change)
            if advice is None:
                continue
            try:
                outcome = self.attempt("trying a fix", change)
            except NotRun as reason:
                first = first or Fix(advice.summary, advice.code, detail=str(reason))
                continue
            fix = Fix(advice.summary, advice.code, tried=True, verified=outcome.finite, detail=outcome.detail)
            if fix.verified:
                return fix
            first = first or fix
        return first


def _sample_guesses(origin: Origin, batch: Batch) -> list[list[int]]:
    """Sets of samples that may be to blame, likeliest first."""
    holding_bad = sorted({sample for samples in batch.nonfinite.values() for sample in samples})
    op = origin.value.producer
    if op is None:
        return [batch.nonfinite.get(origin.given.name, []) if origin.given else [], holding_bad]
    by_position = []
    rows = next((output.shape[0] for output in op.outputs if output.bad and output.shape), 0)
    if rows and rows % batch.size == 0:
        by_position = sorted({row * batch.size // rows for row in op.broken_rows})
    if op.prepares_batch:
        return [holding_bad, by_position]
    return [batch.outliers, by_position]
