"""A job's end of the line to the host: it leaves its progress and its result in a folder."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from typing import Any, Callable

from .errors import NotRun
from .evidence import write_json

PROGRESS_NAME, RESULT_NAME = "progress.json", "result.json"


def serve(perform: Callable[..., dict[str, Any]], arguments: list[str]) -> None:
    job, request, folder = arguments
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the host answers Ctrl-C, and ends this process
    host = os.getppid()

    def publish(progress: dict[str, Any]) -> None:
        if os.getppid() != host:  # nobody is left to end it
            sys.exit(1)
        with contextlib.suppress(OSError):  # Windows refuses while the host reads the last one
            write_json(os.path.join(folder, PROGRESS_NAME), progress)

    try:
        result = perform(job, json.loads(request), publish)
    except NotRun as reason:
        result = {"error": str(reason)}
    write_json(os.path.join(folder, RESULT_NAME), result)
