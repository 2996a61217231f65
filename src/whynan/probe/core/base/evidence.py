"""The files that carry evidence from the probe to the host: one for each training process."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
import time
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar, cast

from . import secrets

FORMAT = 1
SUFFIX = ".evidence.json"
# What a process printed after its probe had failed.
OUTPUT_SUFFIX = ".output"
MARK_SUFFIX = ".seen"
# Begins the mark that all runs of one job share, such as those that srun starts.
JOB_MARK = "job-"
FRAMEWORK_MARK = "framework-"
# An empty file can often still be made on a full disk.
UNSAVED_MARK = "unsaved"
_WRITE_PERIODS_SECONDS = 2, 4, 8, 16, 32, 64
_SHARE_SPENT_WRITING = 0.002
Content = TypeVar("Content")


def masked(content: Content) -> Content:
    """Without secrets. Those that this process was given are known by value, so a message cannot echo them either."""
    variables = (f"{name}={os.environ.get(name)}" for name in list(os.environ))
    known = secrets.values_in(tuple(variables)) + secrets.values_in(tuple(map(str, getattr(sys, "argv", ()))))
    return cast(Content, secrets.mask_json(content, known))


def write_json(path: str, content: Mapping[str, Any], indent: int | None = None) -> None:
    """Replace `path` in one move, so that a reader or a kill never finds half a file. Secrets are masked."""
    draft = f"{path}.{os.getpid()}.tmp"
    try:
        with open(draft, "w", encoding="utf-8", opener=partial(os.open, mode=mode_for(content))) as file:
            file.write(json.dumps(masked(content), indent=indent, allow_nan=False))
    except OSError:
        with contextlib.suppress(OSError):
            os.remove(draft)
        raise
    for attempts_left in reversed(range(20)):
        try:
            os.replace(draft, path)
            return
        except PermissionError:  # Windows refuses while a reader has the target open.
            if not attempts_left:
                raise
            time.sleep(0.01)


def mode_for(content: Mapping[str, Any]) -> int:
    """Evidence or a report that shows the values of a record is its owner's alone."""
    findings = content.get("finding"), (content.get("heal") or {}).get("first_finding")
    return 0o600 if any(finding and finding.get("comparison") for finding in findings) else 0o666


def seconds_to_next_write(seconds_taken: float, wall_clock: float) -> float:
    """A slow disk is written to less often. Ranks wait for each other, so the clock has them write at the same step."""
    affordable = (period for period in _WRITE_PERIODS_SECONDS if seconds_taken <= period * _SHARE_SPENT_WRITING)
    period = next(affordable, _WRITE_PERIODS_SECONDS[-1])
    return period - wall_clock % period


def leave_mark(run_folder: str, name: str) -> None:
    """Note how far a process got. The marks explain a run in which no step was seen."""
    with contextlib.suppress(OSError), open(os.path.join(run_folder, name + MARK_SUFFIX), "a"):
        pass


def number(value: float | None) -> float | str | None:
    """JSON has no NaN or Inf, so they are stored as the strings that `float` reads."""
    return value if value is None or math.isfinite(value) else str(value)
