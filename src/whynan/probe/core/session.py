"""One watched process: its counts, its evidence file, and the decision to stop."""

from __future__ import annotations

import contextlib
import os
import platform
import time
import traceback
from typing import Any, Callable

from . import evidence, finding, plan, process, recurrence
from .bench import Bench
from .council import Council, Peers, Silence
from .facts import Facts
from .hearing import Hearing
from .history import History, Reading
from .lab import Lab, NotRun, Sighting
from .ruling import OWN
from .settings import FOUND_EXIT_STATUS, Settings

_SAVE_EVERY_SECONDS = 2.0
_MOST_BAD_STEPS_LISTED = 1000
_MOST_STEPS_EXAMINED = 5
STEPS_MARKED = 3


class Session:
    def __init__(self, settings: Settings, framework: str, version: str) -> None:
        self.settings = settings
        self.environment: dict[str, Any] = {"framework": framework, "version": version}
        self.active = True
        self.restart()
        evidence.leave_mark(settings.run_folder, evidence.FRAMEWORK_MARK + framework)

    def restart(self) -> None:
        """Begin afresh, as a forked child must."""
        self.history = History(self.settings.steps or 0)
        self.unexplained_leap: str | None = None
        # Digests of the host's generator at the first steps. Two runs that agree on them drew the same numbers.
        self.random_marks: list[str] = []
        self._examined: list[dict[str, Any]] = []
        self._comparing = True
        self.steps = 0
        self.updates = 0
        self.skipped_steps = 0
        self.finding: dict[str, Any] | None = None
        self._bad_steps: list[int] = []
        self._bad_step_count = 0
        self._notes: dict[str, str] = {}
        self._activity: str | None = None
        self._failure: dict[str, str] | None = None
        self._found_at: float | None = None
        self._next_save = 0.0
        self.council: Council | None = None
        self.rank: dict[str, Any] | None = None
        # The finding is another rank's work, and this one has only heard it.
        self._is_hearsay = False
        name = f"{platform.node()}-{os.getpid()}-{os.urandom(3).hex()}"
        self._path = os.path.join(self.settings.run_folder, name + evidence.SUFFIX)

    def join(self, peers: Peers, attempt: str) -> None:
        """This process is one rank of a job. A launcher that restarts the job gives it another `attempt`."""
        self.rank = {"rank": peers.rank, "size": peers.size, "job": None, "own": None}
        with contextlib.suppress(Silence):
            self.council = Council(peers, attempt, self._hear_while_stuck)
            self.rank["job"] = self.council.job
            evidence.leave_mark(self.settings.run_folder, evidence.JOB_MARK + self.council.job)

    def add_step(self, reading: Reading, own_gradient_norm: float | None = None) -> None:
        if self.council is not None:
            self.council.record(reading.step, reading.loss, own_gradient_norm)
        self.history.add(reading)
        self.steps += 1
        if time.monotonic() >= self._next_save:
            self.save()

    def count_bad_step(self, step: int) -> None:
        if not self._bad_steps or step > self._last_bad_step:
            self._last_bad_step: int = step
            self._bad_step_count += 1
            if len(self._bad_steps) < _MOST_BAD_STEPS_LISTED:
                self._bad_steps.append(step)

    def note(self, topic: str, text: str) -> None:
        """Something the user should hear at the end. A later note on a topic replaces the earlier."""
        self._notes[topic] = text

    def note_discarded(self, step: int) -> None:
        text = f"Gradients were not finite at step {step}, and the script skipped or replaced them before any update."
        self.note("discarded", text)

    def end_step(self) -> None:
        if self.settings.steps is not None and self.steps >= self.settings.steps:
            self.finish()
            process.exit_now(0)

    @property
    def experiments_allowed(self) -> bool:
        return self.settings.budget_seconds > 0

    @property
    def wants_diagnosis(self) -> bool:
        """If not, `diagnose` would only count the step."""
        return self.finding is None or (self._comparing and self.experiments_allowed)

    def examine(self, lab: Lab, sighting: Sighting, experiments: Callable[[Bench], None] = plan.investigate) -> Bench:
        """Experiment, and report nothing yet."""
        bench = self._bench(lab, sighting)
        experiments(bench)
        return bench

    def _bench(self, lab: Lab, sighting: Sighting) -> Bench:
        facts = Facts(sighting, self.history.growth(sighting.step + (sighting.phase == "update")))
        facts.unexplained_leap = self.unexplained_leap
        seconds = self.settings.budget_seconds
        return Bench(lab, facts, self.council.within_timeout(seconds, 0.4) if self.council else seconds)

    def diagnose(self, lab: Lab, sighting: Sighting, amend: finding.Amendment | None = None) -> None:
        """Explain the first bad step, compare a few later ones with it, and count them all."""
        if self.finding is None:
            self.conclude(self._bench(lab, sighting), plan.investigate, amend)
            return
        self.count_bad_step(sighting.step)
        # Once the weights are hit, every later step fails for that reason alone.
        self._comparing = self._comparing and not sighting.weights_hit and len(self._examined) < _MOST_STEPS_EXAMINED
        # Other ranks would wait for each examination, and most bad steps here are theirs.
        may_compare = self._comparing and self.experiments_allowed and self.rank is None
        if may_compare and sighting.step > self._examined[-1]["step"]:
            later = finding.to_json(self.examine(lab, sighting).facts)
            self._comparing = not later["weights_hit"]
            if self._comparing:
                self._examined.append({field: later[field] for field in recurrence.FIELDS})
        if len(self._examined) > 1:
            shared = recurrence.describe(self._examined, self._bad_steps)
            self.finding["recurrence"] = {"examined": self._examined, "shared": shared}

    def conclude(
        self, bench: Bench, experiments: Callable[[Bench], None] | None = None, amend: finding.Amendment | None = None
    ) -> None:
        """Make this the run's finding, and stop the process unless told not to."""
        self.count_bad_step(bench.facts.sighting.step)
        self._found_at = time.time()
        hearing = Hearing(self.council, bench, self.settings.stop) if self.council else None
        try:
            if hearing is None or hearing.open(is_proven=experiments is None):
                self._explain(bench, experiments, amend, hearing)
            else:
                self._listen(bench, hearing)
        except Exception as error:
            self._activity = None
            self.finding = self.finding or finding.to_json(bench.facts)
            self.fail(error)
        # The bad step is real even if explaining it failed.
        self._stop_unless_told_not_to()

    def _explain(
        self,
        bench: Bench,
        experiments: Callable[[Bench], None] | None,
        amend: finding.Amendment | None,
        hearing: Hearing | None,
    ) -> None:
        saved = None

        def publish(activity: str | None) -> None:
            self.finding = {**finding.to_json(bench.facts), "capsule": saved}
            self._place(self.finding, bench)
            if amend is not None:
                amend(self.finding)
            self._examined = [{field: self.finding[field] for field in recurrence.FIELDS}]
            self._activity = activity
            self.save()
            if hearing is not None:
                hearing.announce(self.finding, activity)

        bench.announce = publish
        publish("starting the experiments")
        if hearing is not None:
            hearing.experiment_together(self._give_up)
        if hearing is None or hearing.ruling.kind == OWN:
            if experiments is not None:
                experiments(bench)
            saved = self._save_capsule(bench)
        plan.try_fixes(bench)
        publish(None)

    def _place(self, found: dict[str, Any], bench: Bench) -> None:
        """Name the machine and the card, unless the fault is no single rank's."""
        ruling, cards = bench.facts.ruling, self.environment.get("devices") or []
        if ruling is not None and ruling.kind != OWN:
            return
        if self.rank is not None:
            found.update(rank=self.rank["rank"], host=platform.node())
            found["device"] = found["device"] or (cards[0]["device"] if len(cards) == 1 else None)
        found["device_uuid"] = next((card["uuid"] for card in cards if card["device"] == found["device"]), None)

    def _listen(self, bench: Bench, hearing: Hearing) -> None:
        self._adopt(finding.to_json(bench.facts), f"waiting for rank {hearing.ruling.speaker}")
        hearing.experiment_together(self._give_up)
        trouble = hearing.listen(self._adopt)
        if trouble is not None:
            self.note("partial", trouble)
            self.save()

    def _adopt(self, found: dict[str, Any], activity: str | None) -> None:
        self.finding, self._activity, self._is_hearsay = found, activity, True
        self._found_at = self._found_at or time.time()
        self.save()

    def _hear_while_stuck(self, found: dict[str, Any]) -> None:
        if self.settings.stop and self.active:
            with contextlib.suppress(OSError):
                self._adopt(found, None)
            self._stop_unless_told_not_to()

    def _give_up(self) -> None:
        self.note("partial", "A test that needs every rank did not return, so this report is partial.")
        with contextlib.suppress(OSError):
            self.save()
        process.exit_now(FOUND_EXIT_STATUS)

    def _stop_unless_told_not_to(self) -> None:
        if self.council is not None:
            if self.settings.stop:
                with contextlib.suppress(Silence):
                    self.council.adjourn()
            self.council.close()
        if self.settings.stop:
            process.exit_now(FOUND_EXIT_STATUS)

    def _save_capsule(self, bench: Bench) -> dict[str, Any] | None:
        if not self.experiments_allowed:
            return None
        bench.announce("saving the capsule")
        manifest = finding.capsule_manifest(bench.facts)
        folder = os.path.join(self.settings.run_folder, f"capsule-{os.getpid()}")
        try:
            return bench.lab.save_capsule(folder, bench.facts.guilty_op(manifest["finding"]["cause"]), manifest)
        except (NotRun, OSError) as reason:
            return {"path": None, "script": None, "left_out": {"all": str(reason)}}

    def fail(self, error: BaseException) -> None:
        """Stop watching, and say so once."""
        if not self.active:
            return
        self.active = False
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        details = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        self._failure = {"summary": summary, "traceback": details}
        try:
            self.save()
        except OSError:
            with contextlib.suppress(OSError):
                os.write(2, f"whynan: stopped watching, as no evidence can be written ({summary}).\n".encode())

    def finish(self) -> None:
        if self.council is not None:
            self.council.close()
        if self.active and (self.steps or self.finding):
            try:
                self.save(finished=True)
            except OSError as error:
                self.fail(error)
        self.active = False

    def _own_account(self) -> dict[str, Any] | None:
        if self.council is None or self.finding is None:
            return None
        own = self.council.account_of(self.finding["step"])
        return {"loss": evidence.number(own.loss), "gradient_norm": evidence.number(own.gradient_norm)}

    def save(self, finished: bool = False) -> None:
        self._next_save = time.monotonic() + _SAVE_EVERY_SECONDS
        content = {
            "format": evidence.FORMAT,
            "host": platform.node(),
            "pid": os.getpid(),
            "rank": self.rank and {**self.rank, "own": self._own_account()},
            "hearsay": self._is_hearsay,
            "environment": self.environment,
            "finished": finished,
            "steps": self.steps,
            "updates": self.updates,
            "skipped_steps": self.skipped_steps,
            "bad_steps": self._bad_steps,
            "bad_step_count": self._bad_step_count,
            "found_at": self._found_at,
            "activity": self._activity,
            "finding": self.finding,
            "failure": self._failure,
            "notes": list(self._notes.values()),
            "random_marks": self.random_marks,
            "history": self.history.to_json(),
        }
        evidence.write_json(self._path, content)
