"""Keep the report and the page of a long run current."""

import time
from collections.abc import Callable

from whynan.base.schema import Report
from whynan.render.formats import draw_page
from whynan.report.run_folder import RunFolder

# Drawing takes a second of a core that the training may share.
_FIRST_SECONDS, _EVERY_SECONDS, _AFTER_NEWS_SECONDS = 60, 300, 5


class CurrentPage:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._due_at = time.monotonic() + _FIRST_SECONDS
        self.was_drawn = False

    def hurry(self) -> None:
        self._due_at = min(self._due_at, time.monotonic() + _AFTER_NEWS_SECONDS)

    def refresh(self, build: Callable[[], Report]) -> None:
        if time.monotonic() < self._due_at or not self._folder.processes():
            return
        report = build()
        if not report["activity"]:
            self._folder.publish(report, draw_page)
            self._due_at, self.was_drawn = time.monotonic() + _EVERY_SECONDS, True
