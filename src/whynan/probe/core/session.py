"""One watched process: its counts, its finding and its evidence file."""

from __future__ import annotations

import contextlib
import math
import os
import platform
import time
import traceback
from functools import partial
from typing import Any, Callable

from .base import evidence, process, signals, trackers
from .base.formats import Evidence, Finding, fields_of
from .base.patcher import Patcher, TaskStoppedByWhynan
from .base.settings import Settings
from .base.stop_policy import AT_FINDING
from .data import left_out
from .detect.instability import Rise
from .detect.symptom import SAVED_COPY, UNSTABLE, Symptom
from .diagnose import finding, plan, recurrence, triggers
from .diagnose.facts import Facts
from .diagnose.runner import ExperimentRunner
from .distributed.channel import Peers, RankChannel, RankTimeout
from .heal.policy import HealedStep, Healer, LiveStep
from .heal.remedy import LEAVE_OUT, Remedy, lasting_remedy
from .incident import HEALING, Experiments, Incident
from .record.history import History, Reading
from .record.progress import Progress
from .replay.protocols import DeviceChecks, RecordedStep
from .rewind import Rewind
from .stop.rescue_parts import RescueParts
from .stop.stopping import Stopping

_MOST_BAD_STEPS_LISTED = 1000
_MOST_STEPS_EXAMINED = 5
_MOST_FATAL_DIAGNOSES = 3
_FAULT = ("cause", "file", "line")
STEPS_MARKED = 3


class Session:
    def __init__(self, settings: Settings, framework: str, version: str, patcher: Patcher | None = None) -> None:
        self.settings, self.patcher = settings, patcher or Patcher()
        self.environment: dict[str, Any] = {"framework": framework, "version": version}
        self.active = True
        self.restart()
        for remedy in map(Remedy.from_json, settings.remedies):
            if remedy.action == LEAVE_OUT:
                left_out.add(
                    str(remedy.dataset), remedy.size, remedy.records or (), is_given=True, is_late=bool(remedy.name)
                )
        evidence.leave_mark(settings.run_folder, evidence.FRAMEWORK_MARK + framework)

    def restart(self) -> None:
        """Begin afresh, as a forked child must."""
        self.history = History(self.settings.steps or 0)
        self._progress = Progress()
        self._logged: set[str] = set()
        self.unexplained_spike: str | None = None
        # Digests of the host's generator at the first steps. Two runs that agree on them drew the same numbers.
        self.random_marks: list[str] = []
        self._examined: list[dict[str, Any]] = []
        self._comparing = True
        # All later bad steps share one budget.
        self._comparing_seconds = self.settings.budget_seconds
        self._fatal_diagnoses = 0
        # One that the script survived: before a graver one, or under healing.
        self.earlier_finding: Finding | None = None
        self.stopping = Stopping(self.settings, self.patcher, self.note, self.save)
        self.rewind = Rewind(self.stopping.rescue, self.note)
        # A blow-up through finite values. It does not keep a later NaN from being explained.
        self._instability: Finding | None = None
        self.is_device_suspect = False
        self.steps = 0
        self.updates = 0
        self.skipped_steps = 0
        self.finding: Finding | None = None
        self._bad_steps: list[int] = []
        self._bad_step_count = self._bad_count_at_finding = 0
        self._notes: dict[str, str] = {}
        self._activity: str | None = None
        self._failure: dict[str, str] | None = None
        self._found_at: float | None = None
        self._next_save = 0.0
        self._is_saved, self._has_warned, self._has_told = True, False, False
        self.healer = Healer(self.environment["framework"]) if self.settings.heal else None
        # The adapter sets it while the live step can still be redone.
        self.live: LiveStep | None = None
        self.channel: RankChannel | None = None
        self.rank: dict[str, Any] | None = None
        # The finding is another rank's work, and this one has only heard it.
        self._is_second_hand = False
        name = f"{platform.node()}-{os.getpid()}-{os.urandom(3).hex()}"
        self._path = os.path.join(self.settings.run_folder, name + evidence.SUFFIX)

    @property
    def given_remedies(self) -> list[Remedy]:
        remedies = map(Remedy.from_json, self.settings.remedies)
        return [remedy for remedy in remedies if remedy.framework == self.environment["framework"]]

    def has_healed(self, step: int) -> bool:
        return self.healer is not None and self.healer.last_step == step

    def join(self, peers: Peers, attempt: str) -> None:
        """This process is one rank of a job. A launcher that restarts the job gives it another `attempt`."""
        self.rank = {"rank": peers.rank, "size": peers.size, "job": None, "own": None}
        self.rewind.snapshots.are_in_step = True
        with contextlib.suppress(RankTimeout):
            self.channel = RankChannel(peers, attempt, self._hear_while_stuck, self.stopping.prepare_to_stop)
            self.stopping.channel = self.channel
            self.rank["job"] = self.channel.job
            self.stopping.rescue.parts = RescueParts(self.settings.run_folder, self.channel.job, peers.rank, peers.size)
            evidence.leave_mark(self.settings.run_folder, evidence.JOB_MARK + self.channel.job)

    def add_step(self, reading: Reading, own_gradient_norm: float | None = None) -> None:
        if self.channel is not None:
            self.channel.record(reading.step, reading.loss, own_gradient_norm)
        self.history.add(reading)
        self._progress.add(reading.step, self.updates, reading.loss)
        self.steps += 1
        if self.steps == 1:
            for refusal in left_out.refusals(only_if_met=True):
                process.say(refusal)
        if (began := time.monotonic()) >= self._next_save:
            self.save()
            ended = time.monotonic()
            self._next_save = ended + evidence.seconds_to_next_write(ended - began, time.time())

    def count_bad_step(self, step: int) -> None:
        if not self._bad_steps or step > self._last_bad_step:
            self._last_bad_step: int = step
            self._bad_step_count += 1
            if len(self._bad_steps) < _MOST_BAD_STEPS_LISTED:
                self._bad_steps.append(step)

    def note(self, topic: str, text: str) -> None:
        """Something the user should hear at the end. A later note on a topic replaces the earlier."""
        self._notes[topic] = text

    def end_step(self) -> None:
        """May raise the stop."""
        self.stopping.end_step()
        if self.settings.steps is not None and self.steps >= self.settings.steps:
            self.finish()
            process.exit_now(0)

    @property
    def experiments_allowed(self) -> bool:
        return self.settings.budget_seconds > 0

    @property
    def ends_at_a_finding(self) -> bool:
        return self.settings.stop == AT_FINDING and not self.settings.heal

    @property
    def wants_diagnosis(self) -> bool:
        """If not, `diagnose` would only count the step."""
        may_compare = self._comparing and self._comparing_seconds > 0 and self.rank is None
        return self.finding is None or (may_compare and self.stopping.weights_finite)

    @property
    def wants_fatal_diagnosis(self) -> bool:
        """The script has survived its finding, and what now corrupts its weights may be another fault."""
        is_limited = self._fatal_diagnoses >= _MOST_FATAL_DIAGNOSES or not self.experiments_allowed
        if self.finding is None or is_limited or self.rank is not None or not self.stopping.weights_finite:
            return False
        bad_since = self._bad_step_count - self._bad_count_at_finding
        return bool(self.steps - 1 - self.finding["step"] > bad_since) and not self.finding["weights_hit"]

    def examine(
        self,
        recorded: RecordedStep,
        symptom: Symptom,
        experiments: Callable[[ExperimentRunner], None] = plan.investigate,
    ) -> ExperimentRunner:
        """Experiment, and report nothing yet."""
        runner = self._runner(recorded, symptom)
        with signals.deferred():
            experiments(runner)
        return runner

    def _runner(self, recorded: RecordedStep, symptom: Symptom) -> ExperimentRunner:
        facts = Facts(symptom, self.history.growth(symptom.step + (symptom.phase == "update")))
        facts.unexplained_spike = self.unexplained_spike
        facts.framework, facts.is_device_suspect = self.environment["framework"], self.is_device_suspect
        runner = ExperimentRunner(recorded, facts, self._within_timeout(self.settings.budget_seconds, 0.4))
        runner.timeline, runner.snapshots = self.rewind.timeline, self.rewind.snapshots
        if isinstance(recorded, DeviceChecks):
            runner.remedy_of = partial(lasting_remedy, framework=facts.framework)
        runner.scan_seconds = self._within_timeout(math.inf if self.settings.scan_all else 0.0, 0.15)
        return runner

    def _within_timeout(self, seconds: float, share: float) -> float:
        return self.channel.within_timeout(seconds, share) if self.channel else seconds

    def diagnose(self, recorded: RecordedStep, symptom: Symptom, amend: finding.Amendment | None = None) -> None:
        """Explain the first bad step, compare a few later ones with it, and count them all."""
        if self.finding is None:
            self.conclude(self._runner(recorded, symptom), plan.investigate, amend)
            return
        self.count_bad_step(symptom.step)
        if symptom.weights_hit and self.wants_fatal_diagnosis:
            self.diagnose_fatal(recorded, symptom, amend)
            return
        # Once the weights are hit, every later step fails for that reason alone.
        self._comparing = self._comparing and not symptom.weights_hit and len(self._examined) < _MOST_STEPS_EXAMINED
        # Other ranks would wait for each examination, and most bad steps here are theirs.
        if self.wants_diagnosis and symptom.step > self._examined[-1]["step"]:
            runner, began = self._runner(recorded, symptom), time.monotonic()
            recorded.deadline, runner.may_scan = min(recorded.deadline, began + self._comparing_seconds), False
            with signals.deferred():
                plan.investigate(runner)
            self._comparing_seconds -= time.monotonic() - began
            later = finding.to_json(runner.facts)
            self._comparing = not later["weights_hit"]
            if self._comparing:
                self._examined.append(fields_of(later, recurrence.FIELDS))
        if len(self._examined) > 1:
            shared = recurrence.describe(self._examined, self._bad_steps)
            self.finding["recurrence"] = {"examined": self._examined, "shared": shared}

    def diagnose_fatal(self, recorded: RecordedStep, symptom: Symptom, amend: finding.Amendment | None = None) -> None:
        """The step that kills the run becomes its finding, unless it only repeats the first."""
        first, self._fatal_diagnoses = self.finding, self._fatal_diagnoses + 1
        assert first is not None
        runner = self.examine(recorded, symptom)
        later = finding.to_json(runner.facts)
        if later["cause"] == "unknown" or fields_of(later, _FAULT) == fields_of(first, _FAULT):
            return
        self.note("earlier", f"Earlier, the script survived another fault; {finding.in_one_line(first)}")
        self.earlier_finding, self.finding, self._comparing = first, None, False
        self.conclude(runner, None, amend)

    def report_aside(self, recorded: RecordedStep, symptom: Symptom, amend: finding.Amendment | None) -> None:
        """A finding outside the training steps. Other ranks are not asked, and training is watched as before."""
        self._conclude_alone(self._runner(recorded, symptom), None if symptom.kind else plan.investigate, amend)
        self.earlier_finding, self.finding = self.earlier_finding or self.finding, None
        self.save()

    def report_instability(self, runner: ExperimentRunner, rise: Rise) -> None:
        self._conclude_alone(runner, triggers.find_onset, None)
        if self.finding is not None:
            self._instability, self.finding, self.rewind.standing = self.finding, None, rise
            self.save()

    def withdraw_instability(self) -> None:
        step = self._instability["step"] if self._instability else 0
        self.note(
            "recovered", f"The loss that blew up at step {step} was back at its earlier level by step {self.steps}."
        )
        self._instability = self.rewind.standing = None
        self.rewind.detector.begin_again(is_normal=False)
        self.save()

    def _conclude_alone(
        self, runner: ExperimentRunner, experiments: Experiments | None, amend: finding.Amendment | None
    ) -> None:
        healer, channel, live = self.healer, self.channel, self.live
        is_healable = channel is None and runner.facts.symptom.kind == UNSTABLE
        self.healer, self.channel = healer if is_healable else None, None
        try:
            self.conclude(runner, experiments, amend)
        finally:
            self.healer, self.channel, self.live = healer, channel, live and self.live

    def set_finding_aside(self) -> None:
        """Under healing, the script has skipped a bad batch by itself. Later faults are still to be healed."""
        if self.finding is not None and self.healer is not None and self.channel is None:
            self.earlier_finding, self.finding = self.earlier_finding or self.finding, None
            self.healer.refusal = None
            self.save()

    def conclude(
        self,
        runner: ExperimentRunner,
        experiments: Callable[[ExperimentRunner], None] | None = None,
        amend: finding.Amendment | None = None,
    ) -> None:
        """Heal the step, or make it the run's finding. May raise the stop."""
        if runner.facts.symptom.kind not in (UNSTABLE, SAVED_COPY) and runner.facts.symptom.phase != "evaluation":
            self.count_bad_step(runner.facts.symptom.step)
        runner.facts.progress = self._progress.at(runner.facts.symptom.step, runner.facts.symptom.updates)
        self._found_at, self._bad_count_at_finding = time.time(), self._bad_step_count
        with signals.deferred():
            try:
                is_healed = Incident(self, runner, experiments, amend).hold()
                self._tell_trackers(runner.facts.symptom.updates)
                if is_healed:
                    return
            except Exception as error:  # the bad step is real even if explaining it failed
                self._activity = None
                self.finding = self.finding or finding.to_json(runner.facts)
                self.fail(error)
        if self.channel is not None:
            self.channel.end_rounds()
        if runner.facts.snapshot is not None:
            self.rewind.rescue_from(runner.facts.snapshot)
            self.save()
        self.stopping.found(is_before_backward=runner.facts.symptom.step >= self.steps)

    def _tell_trackers(self, updates: int) -> None:
        if not self.settings.log_findings:
            return
        healed = self.healer and self.healer.latest
        text = finding.in_one_line(self.finding) if self.finding else evidence.masked(f"healed: {healed}")
        if text not in self._logged:
            self._logged.add(text)
            for trouble in trackers.log(text, self.finding["updates"] if self.finding else updates):
                self.note(trouble, trouble)

    def publish(self, found: Finding, activity: str | None, is_second_hand: bool = False) -> None:
        """With an `activity`, the finding is still being worked on."""
        self.finding, self._activity, self._is_second_hand = found, activity, is_second_hand
        self._examined = [fields_of(found, recurrence.FIELDS)]
        self._found_at = self._found_at or time.time()
        self.is_device_suspect = self.is_device_suspect or (
            found["cause"] == "hardware" and activity == HEALING and not is_second_hand
        )
        self.save()

    def healed(self, healed_step: HealedStep | None) -> None:
        assert self.healer is not None
        if not self._is_second_hand:
            self.healer.first_finding = self.healer.first_finding or self.finding
        self.finding = self._activity = self._found_at = self.live = None
        self._is_second_hand = False
        if healed_step is not None:
            self.history.correct_last(*healed_step)

    def _hear_while_stuck(self, found: Finding) -> None:
        if self.active and self.finding is None:
            self.publish(found, None, is_second_hand=True)
            self.stopping.heard_of_finding()

    def fail(self, error: BaseException) -> None:
        """Stop watching, and say so once. What is meant for the script is raised again."""
        if isinstance(error, TaskStoppedByWhynan) or signals.came_from_handler(error):
            raise error
        if not self.active:
            return
        self.active = False
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        details = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        self._failure, self._is_saved = {"summary": summary, "traceback": details}, False
        with contextlib.suppress(Exception):  # saving may be what failed
            self.save()
        if not self._is_saved:
            process.say(f"the probe failed and has switched itself off ({summary}).")
        elif not self.patcher.is_temporary:
            with contextlib.suppress(OSError):
                process.copy_output_to(self._path[: -len(evidence.SUFFIX)] + evidence.OUTPUT_SUFFIX)

    def give_up(self, reason: str) -> None:
        """Stop watching, through no fault of the probe's. The evidence stays unfinished."""
        if self.active:
            self.active = False
            self.note("gave up", reason)
            self.save()

    def finish(self) -> None:
        if self.channel is not None:
            self.channel.close()
        if self.active and (self.steps or self.finding):
            rise = None if self.finding or self._instability else self.rewind.detector.at_the_end()
            if rise is not None and rise.now > 10 * abs(rise.before):
                self.note(
                    "rise", f"The loss ended at {rise.now:.3g}, up from {rise.before:.3g}, too late to be judged."
                )
            for refusal in left_out.refusals(only_if_met=False):
                self.note(refusal, refusal)
            self.stopping.finish_rescue()
            self.save(finished=True)
        self.active = False
        self.stopping.old_checkpoints.switch(False)
        self.stopping.wait_for_other_ranks()

    def _own_account(self) -> dict[str, Any] | None:
        if self.channel is None or self.finding is None:
            return None
        own = self.channel.account_of(self.finding["step"])
        return {"loss": evidence.number(own.loss), "gradient_norm": evidence.number(own.gradient_norm)}

    def save(self, finished: bool = False) -> None:
        earlier = self.earlier_finding
        content: Evidence = {
            "format": evidence.FORMAT,
            "host": platform.node(),
            "pid": os.getpid(),
            "rank": self.rank and {**self.rank, "own": self._own_account()},
            "hearsay": self._is_second_hand,
            "environment": self.environment,
            "finished": finished,
            "steps": self.steps,
            "updates": self.updates,
            "skipped_steps": self.skipped_steps,
            "bad_steps": self._bad_steps,
            "bad_step_count": self._bad_step_count,
            "found_at": self._found_at,
            "activity": self._activity,
            "finding": self.finding
            or self._instability
            or (None if self.healer and self.healer.last_step is not None else earlier),
            **self.stopping.to_json(),
            "heal": self.healer and self.healer.to_json(),
            "failure": self._failure,
            "notes": list(self._notes.values()),
            "random_marks": self.random_marks,
            "history": self.history.to_json(),
        }
        try:
            evidence.write_json(self._path, content)
            self._is_saved = True
        except OSError as error:
            if not self._has_warned:
                evidence.leave_mark(self.settings.run_folder, evidence.UNSAVED_MARK)
                reason = error.strerror or error
                process.say(f"cannot write its evidence ({reason}). It keeps watching, and prints any verdict here.")
            self._is_saved, self._has_warned = False, True
        if not self._is_saved and self.finding and self._activity is None and not self._has_told:
            self._has_told = True
            process.say(finding.in_one_line(self.finding))
