"""Tell the host that the script is waiting for a quiet replay. Only the host can speak while that runs."""

from __future__ import annotations

import contextlib
import os
import platform
from collections.abc import Iterator

from . import evidence

SUFFIX = ".pause"


@contextlib.contextmanager
def marked(run_folder: str, step: int, reason: str) -> Iterator[None]:
    path = os.path.join(run_folder, f"{platform.node()}-{os.getpid()}-{step}{SUFFIX}")
    with contextlib.suppress(OSError):
        evidence.write_json(path, {"step": step, "reason": reason})
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.remove(path)
