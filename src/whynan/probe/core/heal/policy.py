"""Which remedy a verdict allows, when to stop allowing it, and the record of what was done."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from ..base.errors import NotRun
from ..base.formats import Finding
from ..diagnose import fixes, plan
from ..diagnose.facts import Facts
from ..diagnose.rules.table import decide
from ..diagnose.runner import ExperimentRunner
from ..replay.changes import AsItWas, Change, OnCpu
from ..replay.protocols import RecordedStep
from .remedy import LASTING, RETRY, SKIP, WIDEN, Remedy, remedy_for

MOST_RETRIES = 6
_FREE_SKIPS, _SHARE_SKIPPED = 3, 0.1
_FAULTS_BEFORE_MOVING = 3
_MOST_FAULTS, _FAULT_WINDOW = 10, 1000
_MOST_STEPS_LISTED = 1000


class HealedStep(NamedTuple):
    loss: float | None
    gradient_norm: float | None

    def agrees_with(self, other: HealedStep) -> bool:
        return all(math.isclose(a or 0, b or 0, rel_tol=1e-3) for a, b in zip(self, other))


class LiveStep(Protocol):
    """The live step. Each method may raise `NotRun`."""

    # Other ranks had a share in its gradients, so they all heal it or none does.
    is_shared: bool

    def tailor(self, remedy: Remedy, recorded: RecordedStep) -> Remedy | None:
        """The remedy as this framework would apply it, or None if it cannot."""

    def prepare(self, remedy: Remedy, recorded: RecordedStep) -> None:
        """Put a standing remedy in force, and compute the step again unless it is to be skipped."""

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
    count: int = 0
    steps: list[int] = field(default_factory=list)
    samples: dict[int, list[int]] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        told = {"action": self.remedy.action, "summary": self.remedy.summary, "edit": self.remedy.edit}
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
        self._framework = framework
        self._remedy_plans: list[RemedyPlan] = []
        self._redone = self._skipped = 0
        self._fault_steps: deque[int] = deque(maxlen=_MOST_FAULTS)

    def recognise(self, runner: ExperimentRunner) -> RemedyPlan | None:
        """One replay, in place of a diagnosis, shows whether this is a fault that was met before."""
        if runner.facts.growth.is_divergence(at_singularity=False):
            return None
        for known in (each for each in self._remedy_plans if each.change is not None):
            try:
                if known.change is not None and runner.attempt("", known.change).finite:
                    return known
            except NotRun:
                continue
        skipping = [known for known in self._remedy_plans if known.remedy.action == SKIP and known.origin]
        if not skipping:
            return None
        runner.trace()
        same = next((each for each in skipping if each.origin == _origin_of(runner.facts)), None)
        if same is not None:
            runner.facts.samples = plan.likely_samples(runner)
        return same

    def choose_remedy(self, runner: ExperimentRunner, live: LiveStep) -> RemedyPlan:
        facts, verdict = runner.facts, decide(runner.facts)
        cause = verdict.cause
        remedy_plan = RemedyPlan(Remedy(SKIP, self._framework), cause, verdict.summary, facts.symptom.step)
        if cause in ("data", "math"):
            edit = next((fix.code or fix.summary for fix in facts.fixes if fix.verified), None)
            skip = live.tailor(Remedy(SKIP, self._framework, "Skip the update.", edit), runner.recorded)
            if skip is None:
                raise Refusal("this step cannot be taken back")
            return replace(remedy_plan, remedy=skip, origin=_origin_of(facts))
        if cause not in ("backend", "precision", "hardware"):
            raise Refusal(f"a fault of the cause {cause} has no safe repair")
        for change in (change for ladder in fixes.ladders(cause, facts) for change in ladder):
            remedy = self._remedy(change, runner, live)
            if remedy is not None and _cures(change, runner):
                moved = (
                    self._remedy(OnCpu(facts.faulty_op(cause), True), runner, live) if remedy.action == RETRY else None
                )
                again = change if remedy.action in (RETRY, WIDEN) else None
                return replace(remedy_plan, remedy=remedy, change=again, next_resort=moved)
        raise Refusal("no remedy that can be applied in flight cured the step")

    def _remedy(self, change: Change, runner: ExperimentRunner, live: LiveStep) -> Remedy | None:
        advice = runner.recorded.advise(change)
        remedy = remedy_for(change, advice, self._framework) if advice else None
        return live.tailor(remedy, runner.recorded) if remedy else None

    def rate_limit(self, remedy_plan: RemedyPlan, step: int) -> RemedyPlan:
        """The remedy to give now, which may be a stronger one."""
        if remedy_plan.remedy.action == SKIP and self._skipped >= _FREE_SKIPS + _SHARE_SKIPPED * step:
            raise Refusal(f"{self._skipped} of {step} steps were skipped already, so the fault is not rare")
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

    def adopt(self, remedy: Remedy, finding: Finding) -> RemedyPlan:
        """Another rank chose it."""
        known = next((each for each in self._remedy_plans if each.remedy == remedy), None)
        return known or RemedyPlan(remedy, finding["cause"], finding["summary"], finding["step"])

    def record(self, remedy_plan: RemedyPlan, step: int, samples: list[int] | None) -> None:
        known = next((each for each in self._remedy_plans if each.remedy == remedy_plan.remedy), None)
        if known is None:
            self._remedy_plans.append(known := remedy_plan)
        known.change, known.origin = remedy_plan.change, remedy_plan.origin or known.origin
        known.next_resort = remedy_plan.next_resort or known.next_resort
        known.count += 1
        is_skip = known.remedy.action == SKIP
        self._skipped, self._redone, self.last_step = self._skipped + is_skip, self._redone + (not is_skip), step
        if len(known.steps) < _MOST_STEPS_LISTED:
            known.steps.append(step)
            known.samples.update({step: samples} if samples and is_skip else {})

    def to_json(self) -> dict[str, Any]:
        return {
            "steps_redone": self._redone,
            "steps_skipped": self._skipped,
            "actions": [remedy_plan.to_json() for remedy_plan in self._remedy_plans],
            "remedies": [each.remedy.to_json() for each in self._remedy_plans if each.remedy.action in LASTING],
            "refusal": self.refusal,
            "first_finding": self.first_finding,
        }


def _cures(change: Change, runner: ExperimentRunner) -> bool:
    try:
        # A fault that comes and goes can strike the one replay too. The retry itself will show.
        return isinstance(change, AsItWas) or runner.attempt("trying a remedy", change).finite
    except NotRun:
        return False


def _origin_of(facts: Facts) -> object:
    origin = facts.origin
    if origin is None:
        return None
    if origin.given is not None:
        return origin.given.role, origin.given.name
    return origin.op and (origin.op.subject.name, origin.op.inner_site, facts.failure and facts.failure.kind)
