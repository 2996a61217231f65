"""The experiments, in order."""

from __future__ import annotations

import math
from dataclasses import replace

from ..base.errors import NotRun
from ..replay.changes import AsItWas, Change, ResetState, Widen, WithoutSamples
from ..replay.results import Batch
from ..trace.failure_kinds import Kind
from ..trace.graph import LARGEST_IN_8_BITS, SIXTEEN_BIT, Op, Role
from ..trace.origin import Origin, garbage_behind, spoiled_a_kept_result
from . import device_plan, fixes, replica_plan
from .facts import MACHINE_CAUSES, NOT_RUN, REPLAY, RESET_STATE, WITHOUT_SAMPLES, Fix
from .rules.table import decide
from .runner import Bench

_MOST_SAMPLES_TESTED_ALONE = 64


def investigate(bench: Bench) -> None:
    examine_device(bench)
    origin = bench.facts.origin
    if origin is not None and decide(bench.facts).cause not in MACHINE_CAUSES:
        if _blames_garbage(bench, origin):
            return
        _test_state(bench, origin)
        _widen(bench, origin)
        _find_samples(bench, origin)


def examine_device(bench: Bench) -> None:
    """All that a finite but absurd gradient gets, since that is a finding only if the device is at fault."""
    bench.trace()
    _replay(bench)
    device_plan.examine_device(bench)
    replica_plan.examine_replicas(bench)


def audit(bench: Bench) -> None:
    """For a step in which nothing has gone visibly wrong."""
    bench.facts.device = bench.lab.accelerator()
    if bench.facts.device:
        device_plan.audit(bench)
        device_plan.try_other_kernels(bench)


def _replay(bench: Bench) -> None:
    outcome = bench.experiment(REPLAY, "replaying the step", AsItWas())
    seen = bench.facts.sighting.loss
    if outcome is None or outcome.loss is None or seen is None:
        return
    bench.facts.same_loss = math.isclose(seen, outcome.loss, rel_tol=1e-5)
    bench.facts.replay_fails_sooner = math.isfinite(seen) and not math.isfinite(outcome.loss)
    if math.isfinite(seen) and not outcome.finite and not math.isclose(seen, outcome.loss, rel_tol=0.02, abs_tol=1e-6):
        bench.facts.sighting = replace(bench.facts.sighting, approximate=True)


def _blames_garbage(bench: Bench, origin: Origin) -> bool:
    """A wider dtype survives an uninitialised weight too, and an update spreads it like a divergence."""
    garbage, facts = garbage_behind(origin), bench.facts
    if garbage is None:
        return False
    outcome = bench.experiment(RESET_STATE, "replaying with ordinary weights", ResetState())
    if not (outcome and outcome.finite) and decide(facts).cause != "divergence":
        return False
    facts.origin, facts.breakage = garbage, None
    return True


def _test_state(bench: Bench, origin: Origin) -> None:
    bad_state = origin.given is not None and origin.given.role in (Role.WEIGHT, Role.BUFFER, Role.SLOT)
    breakage = bench.facts.breakage
    if bad_state or (breakage and (breakage.kind is Kind.UNINITIALISED or breakage.bad_state)):
        bench.experiment(RESET_STATE, "replaying with finite state", ResetState())


def _widen(bench: Bench, origin: Origin) -> None:
    if bench.facts.breakage is None or bench.facts.breakage.kind is Kind.UNINITIALISED:
        return
    for dtype in ("float32", "float64") if origin.value.dtype in SIXTEEN_BIT else ("float64",):
        outcome = bench.experiment(dtype, f"replaying in {dtype}", Widen(dtype))
        if outcome and outcome.finite:
            bench.facts.wide_loss = outcome.loss
            return
        if outcome and any(value.dtype in LARGEST_IN_8_BITS for op in bench.ops for value in op.outputs):
            bench.forget(dtype)
            bench.record(dtype, NOT_RUN, "the step's float8 values cannot be widened, and with them it stays broken")


def _find_samples(bench: Bench, origin: Origin) -> None:
    if origin.given is not None and origin.given.role is not Role.BATCH:
        return
    try:
        bench.facts.batch = batch = bench.do("looking at the batch", bench.lab.batch)
        is_of_samples = batch.size and not spoiled_a_kept_result(origin, batch.size)
        if is_of_samples and decide(bench.facts).cause not in ("divergence", "state"):
            _test_samples(bench, origin, batch)
    except NotRun as reason:
        bench.record(WITHOUT_SAMPLES, NOT_RUN, str(reason))


def _test_samples(bench: Bench, origin: Origin, batch: Batch) -> None:
    def is_sound_without(samples: list[int]) -> bool:
        return bench.attempt("replaying without suspect samples", WithoutSamples(tuple(samples))).finite

    facts, breakage = bench.facts, bench.facts.breakage
    from_data = breakage is None or (breakage.uses_batch and not breakage.uses_weights)
    guesses = [guess for guess in _sample_guesses(origin, batch) if guess]
    if from_data and (batch.size == 1 or (guesses and len(guesses[0]) == batch.size)):
        facts.samples = list(range(batch.size))
        raise NotRun("the batch has no other sample")
    if breakage is None and guesses:
        facts.samples = guesses[0]
    guesses = [guess for guess in guesses if len(guess) < batch.size]
    guilty = next(filter(is_sound_without, guesses), None)
    if guilty is None and from_data and 1 < batch.size <= _MOST_SAMPLES_TESTED_ALONE:
        everyone = range(batch.size)
        failing = [i for i in everyone if not is_sound_without([j for j in everyone if j != i])]
        if 0 < len(failing) < batch.size and is_sound_without(failing):
            guilty = failing
    tested = guilty or next(iter(guesses), None)
    if tested:
        facts.samples = guilty or facts.samples
        bench.experiment(WITHOUT_SAMPLES, "", WithoutSamples(tuple(tested)), f"{len(tested)} of {batch.size} replaced")


def try_fixes(bench: Bench) -> None:
    cause, found = decide(bench.facts).cause, bench.facts.fixes
    for ladder in fixes.ladders(cause, bench.facts):
        fix = _climb(bench, ladder)
        if fix is not None:
            found.append(fix)
    found += fixes.untried(cause, bench.facts)
    found.sort(key=lambda fix: (not fix.verified, fix.tried))


def _climb(bench: Bench, ladder: list[Change]) -> Fix | None:
    first = None
    for change in ladder:
        advice = bench.lab.advise(change)
        if advice is None:
            continue
        try:
            outcome = bench.attempt("trying a fix", change)
        except NotRun as reason:
            first = first or Fix(advice.summary, advice.code, detail=str(reason))
            continue
        fix = Fix(advice.summary, advice.code, tried=True, verified=outcome.finite, detail=outcome.detail)
        if fix.verified:
            return fix
        first = first or fix
    return first


def likely_samples(bench: Bench) -> list[int] | None:
    """By their place in the traced step alone, with no experiment."""
    try:
        batch = bench.lab.batch()
    except NotRun:
        return None
    origin = bench.facts.origin
    return next(filter(None, _sample_guesses(origin, batch)), None) if origin and batch.size else None


def _sample_guesses(origin: Origin, batch: Batch) -> list[list[int]]:
    """Sets of samples that may be to blame, likeliest first."""
    holding_bad = sorted({sample for samples in batch.nonfinite.values() for sample in samples})
    op = origin.value.producer
    if op is None:
        return [batch.nonfinite.get(origin.given.name, []) if origin.given else [], holding_bad]
    by_position = samples_where_it_broke(op, batch.size)
    if op.prepares_batch:
        return [holding_bad, by_position]
    return [batch.outliers, by_position]


def samples_where_it_broke(op: Op, batch_size: int) -> list[int]:
    rows = next((output.shape[0] for output in op.outputs if output.bad and output.shape), 0)
    return sorted({row * batch_size // rows for row in op.broken_rows}) if rows and rows % batch_size == 0 else []
