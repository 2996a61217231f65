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
from .facts import Facts
from .history import History, Reading
from .lab import Lab, NotRun, Sighting
from .settings import FOUND_EXIT_STATUS, Settings

_SAVE_EVERY_SECONDS = 2.0
_MOST_BAD_STEPS_LISTED = 1000
_MOST_STEPS_EXAMINED = 5


class Session:
    def __init__(self, settings: Settings, framework: str, version: str) -> None:
        self.settings = settings
        self.environment: dict[str, Any] = {"framework": framework, "version": version}
        self.active = True
        self.restart()
        evidence.leave_mark(settings.run_folder, "framework")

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
        name = f"{platform.node()}-{os.getpid()}-{os.urandom(3).hex()}"
        self._path = os.path.join(self.settings.run_folder, name + evidence.SUFFIX)

    def add_step(self, reading: Reading) -> None:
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

    def end_step(self) -> None:
        if self.settings.steps is not None and self.steps >= self.settings.steps:
            self.finish()
            process.exit_now(0)

    @property
    def experiments_allowed(self) -> bool:
        return self.settings.budget_seconds > 0

    def examine(self, lab: Lab, sighting: Sighting, experiments: Callable[[Bench], None] = plan.investigate) -> Bench:
        """Experiment, and report nothing yet."""
        bench = self._bench(lab, sighting)
        experiments(bench)
        return bench

    def _bench(self, lab: Lab, sighting: Sighting) -> Bench:
        facts = Facts(sighting, self.history.growth(sighting.step + (sighting.phase == "update")))
        facts.unexplained_leap = self.unexplained_leap
        return Bench(lab, facts, self.settings.budget_seconds)

    def diagnose(self, lab: Lab, sighting: Sighting, amend: finding.Amendment | None = None) -> None:
        """Explain the first bad step, compare a few later ones with it, and count them all."""
        if self.finding is None:
            self.conclude(self._bench(lab, sighting), plan.investigate, amend)
            return
        self.count_bad_step(sighting.step)
        # Once the weights are hit, every later step fails for that reason alone.
        self._comparing = self._comparing and not sighting.weights_hit and len(self._examined) < _MOST_STEPS_EXAMINED
        if self._comparing and self.experiments_allowed and sighting.step > self._examined[-1]["step"]:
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
        saved = None

        def publish(activity: str | None) -> None:
            self.finding = {**finding.to_json(bench.facts), "capsule": saved}
            if amend is not None:
                amend(self.finding)
            self._examined = [{field: self.finding[field] for field in recurrence.FIELDS}]
            self._activity = activity
            self.save()

        bench.announce = publish
        try:
            publish("starting the experiments")
            if experiments is not None:
                experiments(bench)
            saved = self._save_capsule(bench)
            plan.try_fixes(bench)
            publish(None)
        except Exception as error:
            self._activity = None
            self.fail(error)
        # The bad step is real even if explaining it failed.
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
        if self.active and (self.steps or self.finding):
            try:
                self.save(finished=True)
            except OSError as error:
                self.fail(error)
        self.active = False

    def save(self, finished: bool = False) -> None:
        self._next_save = time.monotonic() + _SAVE_EVERY_SECONDS
        content = {
            "format": evidence.FORMAT,
            "host": platform.node(),
            "pid": os.getpid(),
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
