"""Read what a Python process prints once its probe has failed, so that its log can still be watched."""

import codecs
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from whynan.probe.core.evidence import OUTPUT_SUFFIX
from whynan.store import Json

if TYPE_CHECKING:
    from whynan.logs.reader import LogReader

_BLOCK_BYTES = 1 << 20


class Spool:
    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder
        self._logs: dict[Path, tuple[LogReader, codecs.IncrementalDecoder, int]] = {}

    def _read_on(self) -> list["LogReader"]:
        from whynan.logs.reader import LogReader

        for path in self._folder.glob(f"*{OUTPUT_SUFFIX}"):
            fresh = LogReader(), codecs.getincrementaldecoder("utf-8")("replace"), 0
            reader, decoder, position = self._logs.get(path, fresh)
            with contextlib.suppress(OSError), path.open("rb") as file:
                file.seek(position)
                while block := file.read(_BLOCK_BYTES):
                    reader.feed(decoder.decode(block))
                self._logs[path] = reader, decoder, file.tell()
        return [reader for reader, _, _ in self._logs.values()]

    @property
    def fatal_streak(self) -> int:
        return sum(reader.fatal_streak for reader in self._read_on())

    def finish(self) -> Json | None:
        results = (reader.diagnosis() for reader in self._read_on())
        return max(results, key=lambda result: (result["status"] == "nonfinite", result["steps_read"]), default=None)
