"""One watched process: its counts, its evidence file, and the decision to stop."""

from __future__ import annotations

import contextlib
import os
import platform
import time
import traceback
from typing import Any

from . import evidence, finding, process
from .facts import Facts
from .history import History, Reading
from .lab import Lab, Sighting
from .plan import Investigation
from .settings import FOUND_EXIT_STATUS, Settings

_SAVE_EVERY_SECONDS = 2.0
_MOST_BAD_STEPS_LISTED = 1000


class Session:
    def __init__(self, settings: Settings, framework: str, version: str) -> None:
        self.settings = settings
        self._environment = {"python": platform.python_version(), "framework": framework, "version": version}
        self.active = True
        self.restart()
        evidence.leave_mark(settings.run_folder, "framework")

    def restart(self) -> None:
        """Begin afresh, as a forked child must."""
        self.history = History()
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

    def examine(self, lab: Lab, sighting: Sighting) -> Facts:
        """Run the experiments and report nothing."""
        facts = Facts(sighting, self.history.growth(sighting.step + (sighting.phase == "update")))
        Investigation(lab, facts, self.settings.budget_seconds, lambda activity: None).run()
        return facts

    def diagnose(self, lab: Lab, sighting: Sighting, amend: finding.Amendment | None = None) -> None:
        """Explain the first bad step, count the later ones, and stop the process unless told not to."""
        self.count_bad_step(sighting.step)
        if self.finding is not None:
            return
        self._found_at = time.time()
        facts = Facts(sighting, self.history.growth(sighting.step + (sighting.phase == "update")))

        def publish(activity: str | None) -> None:
            self.finding = finding.to_json(facts)
            if amend is not None:
                amend(self.finding)
            self._activity = activity
            self.save()

        try:
            publish("starting the experiments")
            Investigation(lab, facts, self.settings.budget_seconds, publish).run()
            publish(None)
        except Exception as error:
            self._activity = None
            self.fail(error)
        # The bad step is real even if explaining it failed.
        if self.settings.stop:
            process.exit_now(FOUND_EXIT_STATUS)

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
            "environment": self._environment,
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
            "history": self.history.to_json(),
        }
        evidence.write_json(self._path, content)
