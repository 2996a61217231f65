"""Quiet replays of steps that are finite but suspicious, and the audit that the user asked for."""

from __future__ import annotations

from .base.errors import NotRun
from .detect.spikes import Leaps
from .detect.symptom import Sighting
from .diagnose import plan
from .diagnose.facts import AUDIT, FINITE, MACHINE_CAUSES, REPLAY
from .diagnose.rules.table import decide
from .diagnose.runner import Bench
from .replay.protocols import Lab
from .session import Session

# A replay has repeated a leap if its gradient comes within this factor.
REPEATED_WITHIN = 100
DISAGREEMENT = "an op disagreed with the CPU"


class Scrutiny:
    def __init__(self, session: Session) -> None:
        self.leaps = Leaps()
        self._session = session
        self._audited = False

    @property
    def audit_is_due(self) -> bool:
        return self._session.settings.audit and not self._audited and self._session.finding is None

    def audit(self, lab: Lab, sighting: Sighting) -> None:
        self._audited = True
        try:
            bench = self._session.examine(lab, sighting, plan.audit)
        except NotRun as reason:
            self._session.note(AUDIT, f"The audit was not run: {reason}.")
            return
        if not self._blames_device(bench):
            details = [done.detail for done in bench.facts.experiments if done.name == AUDIT]
            self._session.note(AUDIT, f"Audit: {next(iter(details), 'none, as the step ran on the CPU')}.")

    def examine_gradient_leap(self, lab: Lab, sighting: Sighting) -> None:
        bench = self._session.examine(lab, sighting, plan.examine_device)
        if not self._blames_device(bench) and bench.facts.outcome(REPLAY) == FINITE:
            self._remember(sighting, "which no replay repeated")

    def examine_weight_leap(self, lab: Lab, sighting: Sighting) -> None:
        if not self._blames_device(self._session.examine(lab, sighting, plan.audit)):
            self._remember(sighting, "which its gradient and learning rate do not explain")

    def _blames_device(self, bench: Bench) -> bool:
        guilty = decide(bench.facts).cause in MACHINE_CAUSES
        if guilty:
            self._session.conclude(bench)
        return guilty

    def _remember(self, sighting: Sighting, oddity: str) -> None:
        leap = f"step {sighting.step} {sighting.what}, {oddity}"
        self._session.unexplained_leap = f"at {leap}"
        self._session.note("leap", f"At {leap}.")
