"""Which remedy a verdict allows, when to stop allowing it, and the record of what was done."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from ..base.errors import NotRun
from ..base.formats import Finding
from ..data import left_out
from ..detect.symptom import UNSTABLE
from ..diagnose import fixes, plan
from ..diagnose.facts import MOST_OF_RECORDS, Facts
from ..diagnose.rules.table import decide, is_of_onset
from ..diagnose.runner import ExperimentRunner
from ..replay.changes import AsItWas, Change, OnCpu
from ..replay.protocols import RecordedStep
from ..replay.results import Outcome
from . import rollback
from .remedy import LASTING, RETRY, ROLLBACK, SKIP, WIDEN, WITHOUT_SAMPLES, Remedy, remedy_for

MOST_RETRIES = 6
# A step that needs a remedy may be a hard one.
_SLACK = 100
_FREE_SKIPS, _SHARE_SKIPPED = 3, 0.1
_FAULTS_BEFORE_MOVING = 3
_MOST_FAULTS, _FAULT_WINDOW = 10, 1000
_MOST_STEPS_LISTED = 1000


class HealedStep(NamedTuple):
    loss: float | None
    gradient_norm: float | None

    def agrees_with(self, other: HealedStep, within: float = 1e-3) -> bool:
        return all(math.isclose(a or 0, b or 0, rel_tol=within) for a, b in zip(self, other))


class LiveStep(Protocol):
    """The live step. Each method may raise `NotRun`."""

    # Other ranks had a share in its gradients, so they all heal it or none does.
    is_shared: bool

    def tailor(self, remedy: Remedy, recorded: RecordedStep) -> Remedy | None:
        """The remedy as this framework would apply it, or None if it cannot."""

    def prepare(self, remedy: Remedy, recorded: RecordedStep, batch: Change | None) -> None:
        """Put a lasting remedy in force, and compute the step again unless it is skipped. `batch` changes its batch."""

    def commit(self) -> HealedStep | None:
        """Hand the script the new results, or take the step back. None for a skipped step."""


class SkippedUpdates:
    """A skipped step leaves zeros as gradients, on which momentum and decay would still move the weights."""

    def __init__(self) -> None:
        self._due: set[int] = set()
        self._withheld: list[tuple[Any, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._due)

    def skip(self, weights: Iterable[Any]) -> None:
        self._due.update(map(id, weights))

    def cancel(self, weights: Iterable[Any]) -> None:
        """A later backward pass is adding to their gradients."""
        self._due.difference_update(map(id, weights))

    def withhold(self, weights: Iterable[Any]) -> None:
        """Before the update. An optimizer leaves a weight without a gradient alone."""
        for weight in weights:
            if id(weight) in self._due and weight.grad is not None:
                self._due.remove(id(weight))
                self._withheld.append((weight, weight.grad))
                weight.grad = None

    def give_back(self) -> bool:
        """After the update. Whether any gradient was withheld from it."""
        withheld, self._withheld = self._withheld, []
        for weight, zeros in withheld:
            weight.grad = zeros
        return bool(withheld)


@dataclass
class RemedyPlan:
    """One fault that is understood."""

    remedy: Remedy
    cause: str
    diagnosis: str
    step: int
    change: Change | None = None
    # What a later step must show to count as the same fault.
    origin: object = None
    next_resort: Remedy | None = None
    # Of this step: the share of its samples that are bad, and the remedy that keeps their records out.
    share: float = 0.0
    leave_out: dict[str, Any] | None = None
    # Of a rollback: the remedy that limits the learning rate after it.
    rate: dict[str, Any] | None = None
    count: int = 0
    steps: list[int] = field(default_factory=list)
    samples: dict[int, list[int]] = field(default_factory=dict)

    def to_word(self) -> dict[str, Any]:
        told = {"step": self.step, "share": self.share, "leave_out": self.leave_out, "rate": self.rate}
        return {"remedy": self.remedy.to_json(), **told}

    def to_json(self) -> dict[str, Any]:
        lost = {"updates_lost": self.remedy.size} if self.remedy.action == ROLLBACK else {}
        told = {**lost, "action": self.remedy.action, "summary": self.remedy.summary, "edit": self.remedy.edit}
        samples = [{"step": step, "samples": each} for step, each in self.samples.items()]
        found = {"cause": self.cause, "diagnosis": self.diagnosis, "step": self.step}
        return {**told, **found, "count": self.count, "steps": self.steps, "samples": samples}


class Refusal(Exception):
    """Why the run is not healed. The message completes "It was not healed: ..."."""


class Healer:
    def __init__(self, framework: str) -> None:
        self.first_finding: Finding | None = None
        self.refusal: str | None = None
        self.last_step: int | None = None
        # The diagnosis and the remedy of the last step that was healed.
        self.latest = ""
        self._framework = framework
        self._remedy_plans: list[RemedyPlan] = []
        self._redone = self._skipped = 0
        self._batches_replaced = 0.0
        self.can_roll_back = False
        self._rolled_back_at: list[int] = []
        self._rates: dict[tuple[str | None, int | None], Remedy] = {}
        self._left_out: dict[tuple[str | None, int | None], Remedy] = {}
        self._fault_steps: deque[int] = deque(maxlen=_MOST_FAULTS)

    def recognise(self, runner: ExperimentRunner, live: LiveStep) -> RemedyPlan | None:
        """One replay, in place of a diagnosis, shows whether this is a fault that was met before."""
        if runner.facts.growth.is_divergence(at_singularity=False) or runner.facts.symptom.kind == UNSTABLE:
            return None
        for known in (each for each in self._remedy_plans if each.change is not None):
            try:
                if known.change is not None and _is_sound(runner.attempt("", known.change), runner):
                    return known
            except NotRun:
                continue
        if not any(known.origin for known in self._remedy_plans):
            return None
        runner.trace()
        facts = runner.facts
        same = next((each for each in self._remedy_plans if each.origin and each.origin == _origin_of(facts)), None)
        if same is None or facts.origin is None:
            return None
        runner.may_scan = False
        plan.find_samples(runner, facts.origin)
        return self._by_sample(runner, live, replace(same, step=facts.symptom.step, count=0, steps=[], samples={}))

    def _by_sample(self, runner: ExperimentRunner, live: LiveStep, like: RemedyPlan) -> RemedyPlan:
        facts = runner.facts
        if facts.scan is not None and not facts.scan.are_few:
            raise Refusal(
                f"{len(facts.scan.records):,} of {facts.scan.checked:,} records are bad, so the fault is not rare"
            )
        redo = Remedy(WITHOUT_SAMPLES, self._framework, "Redo the step without its bad samples.", like.remedy.edit)
        remedy = facts.sound_batch and live.tailor(redo, runner.recorded)
        remedy = remedy or live.tailor(as_skip(redo), runner.recorded)
        if remedy is None:
            raise Refusal("this step cannot be undone")
        share = len(facts.samples or facts.records) / max(1, facts.batch.size)
        leave_out = facts.scan.to_remedy(self._framework) if facts.scan else None
        return replace(like, remedy=remedy, origin=_origin_of(facts), share=share, leave_out=leave_out)

    def choose_remedy(self, runner: ExperimentRunner, live: LiveStep) -> RemedyPlan:
        facts, verdict = runner.facts, decide(runner.facts)
        cause = verdict.cause
        remedy_plan = RemedyPlan(Remedy(SKIP, self._framework), cause, verdict.summary, facts.symptom.step)
        if facts.onset is not None and (is_of_onset(verdict) or cause == "divergence"):
            return self._roll_back(runner, live, remedy_plan)
        if cause in ("data", "math"):
            edit = next((fix.code or fix.summary for fix in facts.fixes if fix.verified or cause == "data"), None)
            return self._by_sample(runner, live, replace(remedy_plan, remedy=replace(remedy_plan.remedy, edit=edit)))
        if cause not in ("backend", "precision", "hardware"):
            raise Refusal(f"a fault with the cause {cause} has no safe repair")
        for change in (change for ladder in fixes.ladders(cause, facts) for change in ladder):
            remedy = self._remedy(change, runner, live)
            if remedy is not None and _cures(change, runner):
                moved = (
                    self._remedy(OnCpu(facts.faulty_op(cause), True), runner, live) if remedy.action == RETRY else None
                )
                again = change if remedy.action in (RETRY, WIDEN) else None
                return replace(remedy_plan, remedy=remedy, change=again, next_resort=moved)
        raise Refusal("no remedy that can be applied while it runs cured the step")

    def _roll_back(self, runner: ExperimentRunner, live: LiveStep, like: RemedyPlan) -> RemedyPlan:
        facts = runner.facts
        if not self.can_roll_back or live.tailor(like.remedy, runner.recorded) is None:
            raise Refusal("this framework's state cannot be put back while the script runs")
        chosen = rollback.choose(facts, runner.snapshots, self._rolled_back_at)
        if isinstance(chosen, str):
            raise Refusal(chosen)
        lost = facts.symptom.updates - chosen.snapshot.updates
        leave_out = facts.scan.to_remedy(self._framework) if facts.scan else None
        changed = [each["summary"] for each in (chosen.rate, leave_out) if each]
        summary = " ".join([f"Go back to update {chosen.snapshot.updates:,}, which loses {lost:,} updates.", *changed])
        remedy = Remedy(ROLLBACK, self._framework, summary, step=chosen.snapshot.step, size=lost)
        return replace(like, remedy=remedy, rate=chosen.rate, leave_out=leave_out)

    def rolled_back(self, updates: int) -> None:
        self._rolled_back_at.append(updates)

    def _remedy(self, change: Change, runner: ExperimentRunner, live: LiveStep) -> Remedy | None:
        advice = runner.recorded.advise(change)
        remedy = remedy_for(change, advice, self._framework) if advice else None
        return live.tailor(remedy, runner.recorded) if remedy else None

    def rate_limit(self, remedy_plan: RemedyPlan, step: int) -> RemedyPlan:
        """The remedy to give now, which may be a stronger one."""
        if (
            remedy_plan.remedy.action in (SKIP, WITHOUT_SAMPLES)
            and self._skipped >= _FREE_SKIPS + _SHARE_SKIPPED * step
        ):
            raise Refusal(f"{self._skipped} of {step} steps were skipped already, so the fault is not rare")
        if (
            remedy_plan.remedy.action == WITHOUT_SAMPLES
            and self._batches_replaced >= _FREE_SKIPS + MOST_OF_RECORDS * step
        ):
            raise Refusal(
                f"{self._batches_replaced / step:.0%} of the samples so far were bad, so the fault is not rare"
            )
        if remedy_plan.cause != "hardware":
            return remedy_plan
        if len(self._fault_steps) == _MOST_FAULTS and step - self._fault_steps[0] <= _FAULT_WINDOW:
            within = step - self._fault_steps[0] + 1
            raise Refusal(f"{_MOST_FAULTS + 1} faults in {within} steps put this device's finite results in doubt too")
        self._fault_steps.append(step)
        if remedy_plan.count + 1 < _FAULTS_BEFORE_MOVING or remedy_plan.next_resort is None:
            return remedy_plan
        remedy_plan.change = None  # a fault after the move is another op's, and needs a diagnosis of its own
        return RemedyPlan(remedy_plan.next_resort, remedy_plan.cause, remedy_plan.diagnosis, step)

    def adopt(self, word: dict[str, Any], finding: Finding) -> RemedyPlan:
        """Another rank chose it, and sent `RemedyPlan.to_word`."""
        remedy = Remedy.from_json(word["remedy"])
        known = next((each for each in self._remedy_plans if each.remedy == remedy), None)
        known = known or RemedyPlan(remedy, finding["cause"], finding["summary"], word["step"])
        return replace(known, share=word["share"], leave_out=word["leave_out"], rate=word["rate"])

    def _leave_out(self, remedy: Remedy) -> None:
        left_out.add(str(remedy.dataset), remedy.size, remedy.records or ())
        earlier = self._left_out.get((remedy.dataset, remedy.size), remedy)
        records = tuple(dict.fromkeys((*(earlier.records or ()), *(remedy.records or ()))))
        summary = left_out.summary_for(str(remedy.dataset), len(records))
        self._left_out[remedy.dataset, remedy.size] = replace(remedy, records=records, summary=summary)

    def record(self, remedy_plan: RemedyPlan, step: int, samples: list[int] | None) -> None:
        known = next((each for each in self._remedy_plans if each.remedy == remedy_plan.remedy), None)
        if known is None:
            self._remedy_plans.append(known := remedy_plan)
        known.change, known.origin = remedy_plan.change, remedy_plan.origin or known.origin
        known.next_resort = remedy_plan.next_resort or known.next_resort
        known.count += 1
        self.latest = f"{known.diagnosis} {known.remedy.summary}"
        self._batches_replaced += remedy_plan.share
        if remedy_plan.rate:
            limit = Remedy.from_json(remedy_plan.rate)
            self._rates[limit.name, limit.group] = limit
        if remedy_plan.leave_out:
            self._leave_out(Remedy.from_json(remedy_plan.leave_out))
        is_skip = known.remedy.action == SKIP
        self._skipped, self._redone, self.last_step = self._skipped + is_skip, self._redone + (not is_skip), step
        if len(known.steps) < _MOST_STEPS_LISTED:
            known.steps.append(step)
            known.samples.update({step: samples} if samples and known.origin else {})

    def to_json(self) -> dict[str, Any]:
        lasting = [each.remedy for each in self._remedy_plans if each.remedy.action in LASTING]
        return {
            "steps_redone": self._redone,
            "steps_skipped": self._skipped,
            "actions": [remedy_plan.to_json() for remedy_plan in self._remedy_plans],
            "remedies": [each.to_json() for each in (*lasting, *self._left_out.values(), *self._rates.values())],
            "refusal": self.refusal,
            "first_finding": self.first_finding,
        }


def as_skip(remedy: Remedy) -> Remedy:
    return replace(remedy, action=SKIP, summary="Skip the update.")


def _is_sound(outcome: Outcome, runner: ExperimentRunner) -> bool:
    return outcome.finite and not runner.facts.growth.usual.objection(outcome.loss, outcome.gradient_norm, _SLACK)


def _cures(change: Change, runner: ExperimentRunner) -> bool:
    try:
        # A fault that comes and goes can strike the one replay too. The retry itself will show.
        outcome = None if isinstance(change, AsItWas) else runner.attempt("trying a remedy", change)
        return outcome is None or _is_sound(outcome, runner)
    except NotRun:
        return False


def _origin_of(facts: Facts) -> object:
    origin = facts.origin
    if origin is None:
        return None
    if origin.given is not None:
        return origin.given.role, origin.given.name
    return origin.op and (origin.op.subject.name, origin.op.inner_site, facts.failure and facts.failure.kind)
