"""Quiet replays of steps that are finite but suspicious, and the audit that the user asked for."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

from .base import pauses
from .base.errors import NotRun
from .detect.instability import Rise
from .detect.spikes import Spikes
from .detect.symptom import MISMATCH, UNSTABLE, Symptom
from .diagnose import plan
from .diagnose.facts import AUDIT, FINITE, MACHINE_CAUSES, NOT_RUN, OLD_WEIGHTS, REPLAY
from .diagnose.rules.table import decide
from .diagnose.runner import ExperimentRunner
from .distributed.meeting_step import Appointment
from .heal.policy import HealedStep
from .replay.protocols import RecordedStep
from .session import Session
from .triage import BadStep

# A replay has repeated a spike if its gradient comes within this factor.
REPEATED_WITHIN = 100
_STEPS_BETWEEN_LOOKS = 8
# Kernels that add in no fixed order differ by less.
_SAME_WITHIN = 0.05
DISAGREEMENT = "an op disagreed with the CPU"


class SpotChecks:
    def __init__(self, session: Session) -> None:
        self.spikes = Spikes()
        self._session = session
        self._audited = self._rechecks_agree = False
        # Ranks go back together. One that has confirmed a rise keeps it until they meet.
        self._appointment: Appointment | None = Appointment()
        self._confirmed: Rise | None = None

    @property
    def audit_is_due(self) -> bool:
        return self._session.settings.audit and not self._audited and self._session.finding is None

    def audit(self, recorded: RecordedStep, symptom: Symptom) -> None:
        self._audited = True
        try:
            runner = self._examine(recorded, symptom, plan.audit, "the audit is due")
        except NotRun as reason:
            self._session.note(AUDIT, f"The audit was not run: {reason}.")
            return
        if not self._blames_device(runner):
            details = [done.detail for done in runner.facts.experiments if done.name == AUDIT]
            self._session.note(AUDIT, f"Audit: {next(iter(details), 'none, as the step ran on the CPU')}.")

    def examine_gradient_spike(self, recorded: RecordedStep, symptom: Symptom) -> None:
        runner = self._examine(recorded, symptom, plan.examine_device, symptom.what)
        if not self._blames_device(runner) and runner.facts.outcome(REPLAY) == FINITE:
            self._remember(symptom, "which no replay repeated")

    def examine_weight_spike(self, recorded: RecordedStep, symptom: Symptom) -> None:
        if not self._blames_device(self._examine(recorded, symptom, plan.audit, symptom.what)):
            self._remember(symptom, "which its gradient and learning rate do not explain")

    def examine_rise(self, record: Callable[[str], BadStep]) -> None:
        """After a sound step."""
        session, rewind = self._session, self._session.rewind
        if self._meets_other_ranks(record):
            return
        rise, standing = rewind.rise, rewind.standing
        if standing is not None:
            if not session.steps % _STEPS_BETWEEN_LOOKS and rewind.detector.is_back_at(standing):
                session.withdraw_instability()
            return
        if rise is None:
            return
        runner = self._compare_with_old_weights(record, rise)
        outcome = runner.facts.outcome(OLD_WEIGHTS)
        if outcome == FINITE or (outcome == NOT_RUN and rise.is_beyond_doubt):
            if session.healer and session.channel and self._appointment and self._appointment.call(session.channel):
                self._confirmed = rise
            else:
                session.report_instability(runner, rise)
            return
        if outcome == NOT_RUN:
            session.note(
                "rise",
                f"From step {rise.step} the loss rose from {rise.before:.3g} to {rise.now:.3g}. "
                "Whether that is a blow-up or a new task could not be tested.",
            )
        rewind.detector.begin_again(is_normal=True)

    def _compare_with_old_weights(self, record: Callable[[str], BadStep], rise: Rise) -> ExperimentRunner:
        step = record(f"{rise.before:.3g} before, and {rise.now:.3g} now")
        symptom = replace(step.symptom, kind=UNSTABLE, loss=self._session.rewind.timeline.moments[-1].loss)

        def examine(runner: ExperimentRunner) -> None:
            runner.facts.rise = rise.now - rise.before
            plan.examine_rise(runner)

        return self._examine(step.recorded, symptom, examine, "the loss has risen")

    def _meets_other_ranks(self, record: Callable[[str], BadStep]) -> bool:
        """Now or soon. If that does not heal the run, each rank reports alone from then on."""
        session, appointment = self._session, self._appointment
        if appointment is None or session.channel is None or session.live is None:
            return False
        caller = appointment.count_pass(session.channel) if session.live.is_shared else None
        if caller is None:
            return appointment.is_awaited
        rise = self._confirmed if caller == session.channel.rank else None
        if rise is not None:
            runner = self._compare_with_old_weights(record, rise)
        else:
            step = record("it rose on another rank")
            symptom = replace(step.symptom, kind=UNSTABLE, is_reduced=True)
            runner = session.examine(step.recorded, symptom, lambda runner: None)
        if not session.heal_instability_together(runner, rise):
            self._appointment = None
        return True

    def recheck_is_due(self, step: int) -> bool:
        """A device that has had one fault is not trusted again."""
        every = 1 if self._session.is_device_suspect else self._session.settings.recheck
        return bool(every) and not step % every

    def recheck(self, step: BadStep, seen: HealedStep, again: Callable[[], HealedStep]) -> None:
        """Few faults of a device give NaN. State that no replay restores would differ at every step, and not at one."""
        try:
            first = again()
            second = first if first.agrees_with(seen, _SAME_WITHIN) else again()
        except NotRun:
            return
        if second.agrees_with(seen, _SAME_WITHIN):
            self._rechecks_agree = True
        elif (self._rechecks_agree or self._session.is_device_suspect) and first.agrees_with(second):
            numbers = (
                f"loss {each.loss or 0:.4g} and gradient norm {each.gradient_norm or 0:.4g}" for each in (seen, first)
            )
            symptom = replace(step.symptom, kind=MISMATCH, what="it gave {}, and two replays gave {}".format(*numbers))
            runner = self._session.examine(step.recorded, symptom, lambda runner: None)
            runner.facts.device = step.recorded.accelerator()
            self._session.conclude(runner)

    def _examine(
        self, recorded: RecordedStep, symptom: Symptom, experiments: Callable[[ExperimentRunner], None], reason: str
    ) -> ExperimentRunner:
        with pauses.marked(self._session.settings.run_folder, symptom.step, reason):
            return self._session.examine(recorded, symptom, experiments)

    def _blames_device(self, runner: ExperimentRunner) -> bool:
        faulty = decide(runner.facts).cause in MACHINE_CAUSES
        if faulty:
            self._session.conclude(runner)
        return faulty

    def _remember(self, symptom: Symptom, oddity: str) -> None:
        spike = f"step {symptom.step} {symptom.what}, {oddity}"
        self._session.unexplained_spike = f"at {spike}"
        self._session.note("leap", f"At {spike}.")
