"""Run the user's command at each finding, rollback and stop, while the training goes on."""

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from whynan.base.schema import Report, finding_of
from whynan.probe.core.heal.remedy import ROLLBACK
from whynan.render import heal_summary, rows
from whynan.render.console import count, plain, say

LOG_NAME = "on-finding.log"
_MOST_ALERTS = 50
_LONGEST_RUN_SECONDS, _LONGEST_WAIT_AT_THE_END_SECONDS = 300, 10


class Event(NamedTuple):
    kind: str
    key: object
    summary: str


def events_in(report: Report) -> Iterator[Event]:
    """A job may have a launcher on each machine. Exactly one of them has each event."""
    is_first = not report["ranks"] or any(row["rank"] == 0 for row in report["ranks"])
    heal = report["heal"] or {}
    for action in heal.get("actions", ()) if is_first else ():
        kind = "rollback" if action["action"] == ROLLBACK else "finding"
        yield Event(kind, (action["step"], action["summary"]), heal_summary.announcement(action))
    if report["hearsay"]:
        return
    if report["finding"] and not report["activity"] and report["status"] != "healed":
        finding = finding_of(report)
        if all(action["step"] != finding["step"] for action in heal.get("actions", ())):
            summary = f"{rows.headline(finding)}, at {rows.moment(finding)}. {finding['summary']}"
            yield Event("finding", finding["step"], summary)
    if report["stopped"]:
        reason = report["stopped_because"] or "its loss stayed NaN"
        yield Event("stop", None, f"stopped the run after {count(report['steps_watched'], 'step')}: {reason}.")


class Alerts:
    def __init__(self, command: str | None, report: Path) -> None:
        self._command, self._report, self._log = command or "", report, report.with_name(LOG_NAME)
        self._sent: set[object] = set()
        self._running: list[threading.Thread] = []
        self._has_complained = False

    def news_in(self, report: Report) -> list[Event]:
        events = events_in(report) if self._command else ()
        return [event for event in events if event[:2] not in self._sent][: _MOST_ALERTS - len(self._sent)]

    def send(self, report: Report) -> None:
        """The report must have been written."""
        for event in self.news_in(report):
            self._sent.add(event[:2])
            self._running.append(thread := threading.Thread(target=self._run, args=(event,), daemon=True))
            thread.start()

    def _run(self, event: Event) -> None:
        summary = plain(" ".join(event.summary.split())).plain
        told = {"WHYNAN_EVENT": event.kind, "WHYNAN_REPORT": str(self._report), "WHYNAN_SUMMARY": summary}
        try:
            self._log.touch(0o600)
            with self._log.open("ab") as log:
                streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log.fileno(), "stderr": log.fileno()}
                child = psutil.Popen(
                    self._command, shell=True, env=os.environ | told, start_new_session=True, **streams
                )
            if status := child.wait(_LONGEST_RUN_SECONDS):
                self._complain(f"exited with {status}")
        except psutil.TimeoutExpired:
            with contextlib.suppress(psutil.Error):
                for process in (*child.children(recursive=True), child):
                    process.kill()
            self._complain(f"was ended after {_LONGEST_RUN_SECONDS} s")
        except OSError as error:
            self._complain(f"could not be run ({error.strerror})")

    def _complain(self, what: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            say(f"the command of --on-finding {what}. Its output is in {self._log}.")

    def finish(self) -> None:
        """A scheduler ends what a job leaves behind. A command that takes longer is left to run."""
        until = time.monotonic() + _LONGEST_WAIT_AT_THE_END_SECONDS
        for thread in self._running:
            thread.join(max(0, until - time.monotonic()))
