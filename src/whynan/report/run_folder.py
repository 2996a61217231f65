"""The output folder. Each run has a folder of its own in it, so runs that share one lose nothing."""

import contextlib
import filecmp
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from whynan.base.errors import UsageError
from whynan.base.schema import Json, Saved
from whynan.probe.core.base import evidence, pauses
from whynan.probe.core.base.formats import Evidence
from whynan.probe.core.heal import remedy

REPORT_NAME = "report.json"
PAGE_NAME = "report.html"
RECORDS_NAME, PATCH_NAME, SUSPECTS_NAME = "bad-records.txt", "fix.patch", "suspects.tsv"


class RunFolder:
    def __init__(self, out: Path, path: Path) -> None:
        self.out = out
        self.path = path
        self._read: dict[str, tuple[tuple[int, int, int], Evidence]] = {}

    @classmethod
    def create(cls, out: Path) -> "RunFolder":
        path = out.absolute() / "runs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
        try:
            foreign = [name for name in (REPORT_NAME, PAGE_NAME, remedy.FILE_NAME) if _is_foreign(out / name)]
            if foreign:
                raise UsageError(f"{out / foreign[0]} is not whynan's, and would be replaced. Choose another --out.")
            path.mkdir(parents=True)
            tempfile.TemporaryFile(dir=out).close()
        except OSError as error:
            raise UsageError(f"Cannot write to {out}: {error.strerror}. Choose another folder with --out.") from None
        return cls(out, path)

    def refresh(self) -> bool:
        """Read the evidence that has changed, and say whether any had."""
        changed = False
        for path in self.path.glob(f"*{evidence.SUFFIX}"):
            try:
                status = path.stat()
                stamp = (status.st_mtime_ns, status.st_size, status.st_ino)
                if path.name not in self._read or self._read[path.name][0] != stamp:
                    self._read[path.name] = (stamp, json.loads(path.read_bytes()))
                    changed = True
            except (OSError, ValueError):  # it is being replaced; the next look will have it
                continue
        return changed

    def processes(self) -> list[Evidence]:
        return [content for _, (_, content) in sorted(self._read.items())]

    def marks(self) -> set[str]:
        return {path.name.removesuffix(evidence.MARK_SUFFIX) for path in self.path.glob(f"*{evidence.MARK_SUFFIX}")}

    def pauses(self) -> list[Json]:
        """The quiet replays that are running now."""
        found = []
        for path in self.path.glob(f"*{pauses.SUFFIX}"):
            with contextlib.suppress(OSError, ValueError):  # it has just ended
                found.append(json.loads(path.read_bytes()))
        return found

    def save_remedies(self, remedies: list[Json]) -> str | None:
        try:
            for folder in (self.path, self.path.parents[1]):
                evidence.write_json(str(folder / remedy.FILE_NAME), {"format": remedy.FORMAT, "remedies": remedies}, 1)
        except OSError:
            return None
        return str(self.out / remedy.FILE_NAME)

    def save_file(self, name: str, content: bytes) -> str:
        """Returns the path to show. A file of that name which no run has written is left alone."""
        latest = self.path.parents[1] / name
        is_foreign = latest.exists() and not _has_copy(latest)
        (self.path / name).touch(0o600)  # a patch must quote its lines unmasked
        (self.path / name).write_bytes(content)
        if is_foreign:
            return str(self.path / name)
        shutil.copy(self.path / name, latest)
        return str(self.out / name)

    def _shares_job_with_writer(self, name: str) -> bool:
        jobs = [mark.name for mark in self.path.glob(f"{evidence.JOB_MARK}*{evidence.MARK_SUFFIX}")]
        return any(file.with_name(job).exists() for file in self.path.parent.glob(f"*/{name}") for job in jobs)

    def publish(self, report: Saved, draw_page: Callable[[Saved], str] | None = None) -> Path | OSError:
        """A full disk must not cost the verdict on the screen, so the error is returned."""
        folders = self.path, self.path.parents[1]
        try:
            for folder in folders:
                evidence.write_json(str(folder / REPORT_NAME), report, indent=1)
            for name in (RECORDS_NAME, PATCH_NAME):
                if report.get("finding") and not (self.path / name).exists():
                    _drop_stale(folders[1] / name)
            # A job script acts on this one. Another machine's launcher may have just written it, for this same job.
            if not (self.path / SUSPECTS_NAME).exists() and not self._shares_job_with_writer(SUSPECTS_NAME):
                _drop_stale(folders[1] / SUSPECTS_NAME)
            if draw_page is None:
                _drop_stale(folders[1] / PAGE_NAME)
                return self.out / REPORT_NAME
            page = draw_page(evidence.masked(report))
            for folder in folders:
                (folder / PAGE_NAME).unlink(missing_ok=True)
                (folder / PAGE_NAME).touch(evidence.mode_for(report))
                (folder / PAGE_NAME).write_text(page, encoding="utf-8")
        except OSError as error:
            return error
        return self.out / PAGE_NAME


def _is_foreign(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1000)
    return b'"format"' not in start and b"<title>whynan" not in start


def _has_copy(path: Path) -> bool:
    return path.is_file() and any(filecmp.cmp(path, kept, False) for kept in path.parent.glob(f"runs/*/{path.name}"))


def _drop_stale(path: Path) -> None:
    """An earlier run's file must not stand beside this run's report. That run's own folder keeps a copy."""
    if _has_copy(path):
        path.unlink(missing_ok=True)
