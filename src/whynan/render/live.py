"""What whynan says while the command runs, and when it ends."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from rich.progress_bar import ProgressBar
from rich.status import Status

from whynan.base.schema import Json, Report, finding_of
from whynan.probe.core.diagnose.facts import SCANNING
from whynan.render import ending, heal_summary, rows, terminal
from whynan.render.console import console, plain, say, show
from whynan.render.tables import table

_TELL_EVERY_SECONDS = 10
_LONGEST_SILENT_PAUSE_SECONDS = 2


class LiveView:
    def __init__(self, budget_seconds: float) -> None:
        self._shown_steps: set[int] = set()
        self._has_told_death = False
        self._budget_seconds = budget_seconds
        self._has_shown_failure = False
        self._activity: str | None = None
        self._announced: set[str] = set()
        self._scan_told_at = 0.0
        # When to speak of each step's pause. Ranks that pause together share one line.
        self._pauses_due: dict[int, float] = {}
        self._spinner = Status("", console=console())

    def __enter__(self) -> "LiveView":
        return self

    def __exit__(self, *error: object) -> None:
        self._stop_spinner()

    def update(self, report: Report) -> None:
        self._show_failure(report)
        self._announce_actions(report)
        self._announce_death(report)
        activity = report["activity"]
        if activity == SCANNING and not report["hearsay"]:
            self._show_scan(finding_of(report)["scan"] or {})
        if not activity or activity == self._activity or self.has_shown(report) or report["hearsay"]:
            return
        if self._activity is None:
            self._leave_progress_bar()
            finding = finding_of(report)
            where = f"at {rows.moment(finding)}" + f" on rank {finding['rank']}" * (finding["rank"] is not None)
            symptom = "the loss has stayed high: " * finding["unstable"] + finding["symptom"]
            say(f"{where}, {symptom}. Experimenting for up to {self._budget_seconds:g} s.")
        self._activity = activity
        if console().is_terminal:
            self._spinner.update(plain(activity))
            self._spinner.start()
        else:
            say(f"{activity}...")

    def tell_of_pauses(self, pauses: list[Json]) -> None:
        now = time.monotonic()
        for pause in pauses:
            step = pause["step"]
            if now >= self._pauses_due.setdefault(step, now + _LONGEST_SILENT_PAUSE_SECONDS):
                self._pauses_due[step] = math.inf
                self._leave_progress_bar()
                say(f"at step {step}, {pause['reason']}. Checking that step for up to {self._budget_seconds:g} s.")

    def _show_scan(self, scan: Json) -> None:
        checked, total = scan["checked"], scan["total"]
        text = f"{SCANNING}: {checked:,}{f' of {total:,}' if total else ''} checked, {len(scan['records']):,} bad"
        if self._activity != SCANNING:
            self._scan_told_at = time.monotonic()
        elif console().is_terminal:
            self._spinner.update(table([(plain(text), ProgressBar(total, checked, width=30))]))
        elif time.monotonic() > self._scan_told_at + _TELL_EVERY_SECONDS:
            self._scan_told_at = time.monotonic()
            say(text)

    def _announce_actions(self, report: Report) -> None:
        actions = report["heal"]["actions"] if report["heal"] else []
        for announcement in map(heal_summary.announcement, actions):
            if announcement not in self._announced:
                self._stop_spinner()
                self._activity = None
                self._announced.add(announcement)
                say(announcement)

    def _announce_death(self, report: Report) -> None:
        if report["dead"] and not (self._has_told_death or report["stopped"]) and self.has_shown(report):
            self._has_told_death = True
            say(ending.death(report))

    def has_shown(self, report: Report) -> bool:
        return report["finding"] is not None and finding_of(report)["step"] in self._shown_steps

    def show_finding(self, report: Report) -> None:
        self._stop_spinner()
        self._activity = None
        self._shown_steps.add(finding_of(report)["step"])
        if not report["hearsay"]:
            show(terminal.finding_in_full(report))

    def finish(self, report: Report, save: Callable[[], Path | OSError]) -> None:
        """The verdict comes first, as drawing the page takes a moment."""
        self._show_failure(report)
        self._announce_actions(report)
        if report["finding"] and not self.has_shown(report):
            self.show_finding(report)
        say(terminal.closing_line(report, save()))
        for line in ending.load_lines(report):
            console().print(line, soft_wrap=True)

    def _show_failure(self, report: Report) -> None:
        if report["probe_failure"] and not self._has_shown_failure:
            self._has_shown_failure = True
            say(terminal.probe_failure(report))

    def _leave_progress_bar(self) -> None:
        if console().is_terminal:
            console().line()

    def _stop_spinner(self) -> None:
        if self._activity is not None and console().is_terminal:
            self._spinner.stop()
