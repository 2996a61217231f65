"""Run experiments under a time budget, and write down what they show."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Callable, TypeVar

from ..base import signals
from ..base.errors import NotRun, SoundInPart
from ..record.snapshots import Snapshots
from ..record.timeline import Timeline
from ..replay.changes import Change, OnCpu
from ..replay.protocols import DeviceChecks, RecordedStep, lacking
from ..replay.results import Advice, Outcome
from ..trace import plot_data
from ..trace.failure_kinds import explain
from ..trace.graph import Op
from ..trace.origin import find_origin, is_in_a_loop, is_part_of_the_loss
from ..trace.random_draws import draw_behind
from .facts import FINITE, NONFINITE, NOT_RUN, TRACE, Experiment, Facts

T = TypeVar("T")


class ExperimentRunner:
    """`announce` is told of each experiment before it starts, so what is known can be saved: one may crash."""

    def __init__(self, recorded: RecordedStep, facts: Facts, budget_seconds: float) -> None:
        self.recorded = recorded
        self.facts = facts
        facts.can_check_ops = isinstance(recorded, DeviceChecks)
        self.announce: Callable[[str], None] = lambda activity: None
        self.ops: list[Op] = []
        self.timeline, self.snapshots = Timeline(), Snapshots(lambda topic, text: None)
        # The remedy that makes a change in the unchanged script, if there is one.
        self.remedy_of: Callable[[Change, Advice], dict[str, Any] | None] = lambda change, advice: None
        self.may_scan = True
        # For a scan of the whole data set, on top of the budget. 0 unless the user has asked for one.
        self.scan_seconds = 0.0
        self._outcomes: dict[Change, Outcome] = {}
        recorded.deadline = time.monotonic() + budget_seconds

    @property
    def device(self) -> DeviceChecks:
        if not isinstance(self.recorded, DeviceChecks):
            raise lacking(self.recorded)
        return self.recorded

    @property
    def seconds_left(self) -> float:
        return self.recorded.deadline - time.monotonic()

    def within(self, share: float) -> contextlib.AbstractContextManager[None]:
        """Give what follows only a share of the time that is left."""
        return self.until(min(self.recorded.deadline, time.monotonic() + share * self.seconds_left))

    @contextlib.contextmanager
    def until(self, deadline: float) -> Iterator[None]:
        before, self.recorded.deadline = self.recorded.deadline, deadline
        try:
            yield
        finally:
            self.recorded.deadline = before

    def do(self, activity: str, action: Callable[[], T], quiet: bool = False) -> T:
        if signals.is_urgent():
            raise NotRun("the job got a signal")
        if self.seconds_left <= 0:
            raise NotRun("the time budget ran out")
        if not quiet:
            self.announce(activity)
        return action()

    def attempt(self, activity: str, change: Change) -> Outcome:
        if change not in self._outcomes:
            self._outcomes[change] = self.do(activity, lambda: self.recorded.attempt(change))
        return self._outcomes[change]

    def experiment(self, name: str, activity: str, change: Change, lead: str = "") -> Outcome | None:
        try:
            outcome = self.attempt(activity, change)
        except SoundInPart as part:
            outcome, self.facts.is_cured_in_part = Outcome(True, str(part), part.loss), True
        except NotRun as reason:
            self.record(name, NOT_RUN, str(reason))
            return None
        self.record(name, FINITE if outcome.finite else NONFINITE, "; ".join(filter(None, (lead, outcome.detail))))
        return outcome

    def record(self, name: str, outcome: str, detail: str) -> None:
        self.facts.experiments.append(Experiment(name, outcome, detail))

    def forget(self, *names: str) -> None:
        self.facts.experiments = [done for done in self.facts.experiments if done.name not in names]

    def trace(self, on_cpu: OnCpu | None = None) -> None:
        try:
            trace = self.do("tracing the step op by op", lambda: self.recorded.trace(on_cpu))
        except NotRun as reason:
            self.record(TRACE, NOT_RUN, str(reason))
            return
        self.ops, self.facts.bad_state, self.facts.stage = trace.ops, trace.bad_state, trace.stage
        if trace.is_approximate:
            self.facts.symptom = replace(self.facts.symptom, approximate=True)
        self.facts.origin = origin = find_origin(trace.symptom) if trace.symptom else None
        self.facts.failure = explain(origin) if origin else None
        self.facts.is_in_loss = origin is not None and is_part_of_the_loss(origin, trace.ops)
        self.facts.is_in_loop = origin is not None and is_in_a_loop(origin, trace.ops)
        self.facts.draw = draw_behind(self.facts.failure, trace.ops, self.facts.symptom.site)
        self.facts.magnitudes = plot_data.magnitudes(trace.ops, origin)
        conditioned = [op for op in trace.ops if op.condition is not None]
        self.facts.worst_conditioned = max(conditioned, key=lambda op: op.condition or 0, default=None)
