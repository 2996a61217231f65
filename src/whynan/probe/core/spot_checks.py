"""Quiet replays of steps that are finite but suspicious, and the audit that the user asked for."""

from __future__ import annotations

from .base.errors import NotRun
from .detect.spikes import Spikes
from .detect.symptom import Symptom
from .diagnose import plan
from .diagnose.facts import AUDIT, FINITE, MACHINE_CAUSES, REPLAY
from .diagnose.rules.table import decide
from .diagnose.runner import ExperimentRunner
from .replay.protocols import RecordedStep
from .session import Session

# A replay has repeated a spike if its gradient comes within this factor.
REPEATED_WITHIN = 100
DISAGREEMENT = "an op disagreed with the CPU"


class SpotChecks:
    def __init__(self, session: Session) -> None:
        self.spikes = Spikes()
        self._session = session
        self._audited = False

    @property
    def audit_is_due(self) -> bool:
        return self._session.settings.audit and not self._audited and self._session.finding is None

    def audit(self, recorded: RecordedStep, symptom: Symptom) -> None:
        self._audited = True
        try:
            runner = self._session.examine(recorded, symptom, plan.audit)
        except NotRun as reason:
            self._session.note(AUDIT, f"The audit was not run: {reason}.")
            return
        if not self._blames_device(runner):
            details = [done.detail for done in runner.facts.experiments if done.name == AUDIT]
            self._session.note(AUDIT, f"Audit: {next(iter(details), 'none, as the step ran on the CPU')}.")

    def examine_gradient_spike(self, recorded: RecordedStep, symptom: Symptom) -> None:
        runner = self._session.examine(recorded, symptom, plan.examine_device)
        if not self._blames_device(runner) and runner.facts.outcome(REPLAY) == FINITE:
            self._remember(symptom, "which no replay repeated")

    def examine_weight_spike(self, recorded: RecordedStep, symptom: Symptom) -> None:
        if not self._blames_device(self._session.examine(recorded, symptom, plan.audit)):
            self._remember(symptom, "which its gradient and learning rate do not explain")

    def _blames_device(self, runner: ExperimentRunner) -> bool:
        faulty = decide(runner.facts).cause in MACHINE_CAUSES
        if faulty:
            self._session.conclude(runner)
        return faulty

    def _remember(self, symptom: Symptom, oddity: str) -> None:
        spike = f"step {symptom.step} {symptom.what}, {oddity}"
        self._session.unexplained_spike = f"at {spike}"
        self._session.note("leap", f"At {spike}.")
