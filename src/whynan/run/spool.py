"""Read what a Python process prints once its probe has failed, so that its log can still be watched."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from whynan.base.schema import Json
from whynan.base.text import decode_stream
from whynan.probe.core.base.evidence import OUTPUT_SUFFIX

if TYPE_CHECKING:
    from whynan.logs.reader import LogReader


class Spool:
    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder
        self._logs: dict[Path, tuple[LogReader, int]] = {}

    def _read_on(self) -> list["LogReader"]:
        """The probe appends whole pieces of text, so no read ends inside a character."""
        from whynan.logs.reader import LogReader

        for path in self._folder.glob(f"*{OUTPUT_SUFFIX}"):
            reader, position = self._logs.get(path) or (LogReader(), 0)
            with contextlib.suppress(OSError), path.open("rb") as file:
                file.seek(position)
                for text in decode_stream(file):
                    reader.feed(text)
                self._logs[path] = reader, file.tell()
        return [reader for reader, _ in self._logs.values()]

    @property
    def fatal_streak(self) -> int:
        return sum(reader.fatal_streak for reader in self._read_on())

    def finish(self) -> Json | None:
        results = (reader.diagnosis() for reader in self._read_on())
        return max(results, key=lambda result: (result["status"] == "nonfinite", result["steps_read"]), default=None)
