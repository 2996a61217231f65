"""Act on the harm policy: hold a bad step, retest it, count it or have it diagnosed. That may raise the stop."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Callable

from .detect.harm import BAD_GRADIENT, Action, Decision, HarmPolicy, Observation
from .detect.symptom import Symptom
from .diagnose.finding import Amendment
from .replay.protocols import RecordedStep
from .session import Session

# How long, and how often, a rank with bad gradients waits to hear whether another has begun a diagnosis.
_REQUEST_SECONDS, _MOST_REQUESTS_AWAITED = 2.0, 4


@dataclass
class BadStep:
    recorded: RecordedStep
    symptom: Symptom
    # Called just before a diagnosis. Returns what the adapter adds to the finding.
    prepare: Callable[[], Amendment | None] = lambda: None
    # None if that cannot be tried.
    fails_at_any_scale: Callable[[], bool | None] = lambda: None


class Triage:
    def __init__(self, session: Session) -> None:
        self.policy = HarmPolicy()
        # Its gradients do harm only if an update takes them.
        self.pending: BadStep | None = None
        # The first bad pass since the last update. The weights are still the ones that it saw.
        self._first: BadStep | None = None
        self._session = session
        self._requests_awaited = 0

    def after_backward(self, seen: Observation, record: Callable[[str, str], BadStep]) -> bool:
        """Whether nothing was wrong. `record` takes the phase and the symptom, and is called only if need be."""
        session, decision = self._session, self.policy.after_backward(seen)
        if decision.action is Action.OK:
            return True

        def recorded() -> BadStep:
            step, is_hit = record(decision.phase, decision.what), seen.weights_finite is False
            recovers = decision.what.startswith("the loss") and seen.gradient_norm is not None and seen.gradients_finite
            changes: dict[str, Any] = {"weights_hit": is_hit, "can_recover": recovers and not is_hit}
            return replace(step, symptom=replace(step.symptom, loss=seen.loss, loss_scale=seen.loss_scale, **changes))

        if session.finding is not None:
            self._after_finding(seen, decision, recorded)
        elif decision.action is Action.REPORT:
            self.report(recorded())
        elif decision.action is not Action.SKIP:
            self._hold(seen, decision, recorded())
        elif seen.loss_scale:
            session.skipped_steps += 1
        else:
            self._note_discarded(session.steps - 1)
        return False

    def _hold(self, seen: Observation, decision: Decision, step: BadStep) -> None:
        self._first, culprit = self._first or step, None
        if decision.action is Action.RETEST:
            fails, culprit = self._retest(step)
            decision = self.policy.after_retest(seen, fails)
        if decision.action is Action.REPORT:
            self.report(culprit or step, what=decision.what)
        elif self.is_asked_to_join(wait=not seen.loss_scale and self.pending is None):
            self.report(self.pending or step)
        else:
            self._session.skipped_steps += bool(seen.loss_scale)
            self.pending = self.pending or step

    def _retest(self, latest: BadStep) -> tuple[bool | None, BadStep | None]:
        """The ranks of a job can only agree on the latest step."""
        first, fails = self._first if self._session.rank is None else None, None
        for step in [latest] if first is None or first is latest else [first, latest]:
            if fails := step.fails_at_any_scale() if self._session.experiments_allowed else None:
                return True, step
        return fails, None

    def _after_finding(self, seen: Observation, decision: Decision, recorded: Callable[[], BadStep]) -> None:
        session = self._session
        is_overflow = (
            bool(seen.loss_scale) and decision.what.startswith(BAD_GRADIENT) and seen.weights_finite is not False
        )
        session.skipped_steps += is_overflow
        if not is_overflow:
            session.count_bad_step(session.steps - 1)
        is_fatal = seen.weights_finite is False and session.wants_fatal_diagnosis
        awaits_update = seen.weights_finite is None and not seen.gradients_finite and self.pending is None
        may_be_fatal = awaits_update and session.wants_fatal_diagnosis
        is_compared = session.wants_diagnosis and not is_overflow and decision.action is not Action.SKIP
        if is_fatal or may_be_fatal or is_compared:
            step, pending = recorded(), self.pending
            if is_fatal or is_compared:
                self.report(step)
            self.pending = step if may_be_fatal else pending

    def report(self, step: BadStep, /, **changes: Any) -> None:
        self.pending = self._first = None
        self._session.diagnose(step.recorded, replace(step.symptom, **changes), step.prepare())

    def update_takes_bad_gradients(self, **changes: Any) -> None:
        step, self.pending = self.pending, None
        if step is not None and self._session.finding is None:
            self.report(step, **changes)
        elif step is not None and self._session.wants_fatal_diagnosis:
            self._session.diagnose_fatal(step.recorded, replace(step.symptom, **changes), step.prepare())

    def gradients_discarded(self) -> None:
        step, self.pending = self.pending, None
        if step is not None and not self.policy.scale:
            self._note_discarded(step.symptom.step)

    def _note_discarded(self, step: int) -> None:
        text = f"Gradients were not finite at step {step}, and the script skipped or replaced them before any update."
        self._session.note("discarded", text)

    def update_made(self, model: Hashable, weights_finite: bool) -> None:
        self._first = None
        self.policy.update_made()
        self._session.stopping.updated(model, weights_finite)

    def update_skipped(self, model: Hashable) -> None:
        self.policy.update_skipped()
        stopping = self._session.stopping
        # Until there is a finding, it is a loss scaler's routine. A sweep's last trial must not become current again.
        if self._session.finding is not None and stopping.policy.is_current(model):
            stopping.skipped(model)

    def is_asked_to_join(self, wait: bool) -> bool:
        """Going on could leave this rank stuck in a collective, such as that of a gradient clip."""
        channel = self._session.channel
        if channel is None or self._session.finding is not None:
            return False
        self._requests_awaited += wait
        may_wait = self._session.live is not None or (wait and self._requests_awaited <= _MOST_REQUESTS_AWAITED)
        return channel.is_asked_to_join(_REQUEST_SECONDS * may_wait)

    def finish(self, died_of_nan: bool = False) -> None:
        session, last = self._session, self.pending
        if last is None or session.finding is not None:
            return
        culprit = last if died_of_nan else self._retest(last)[1] if self.policy.wants_retest_at_exit() else None
        if culprit is not None:
            self.report(culprit)
        elif not self.policy.scale:
            step = (self._first or last).symptom.step
            session.note("unused", f"Gradients were not finite from step {step} on, and no update used them.")
        elif not session.updates:
            session.note("unused", "The loss scaler skipped every update, so nothing was learned.")
