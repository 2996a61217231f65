"""Have another interpreter do work that needs a framework or a device."""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from whynan.base.errors import UsageError
from whynan.base.schema import Json
from whynan.launch.command import BOOT_FOLDER, python_with, start
from whynan.launch.signals import end_tree, has_ended
from whynan.probe.core.base.job_server import PROGRESS_NAME, RESULT_NAME


class JobDied(UsageError):
    def __init__(self, python: str, job: str, status: int) -> None:
        super().__init__(f"{python} ended with status {status} before the {job} was done.")
        self.status = status


def perform(job: str, request: Json, python: str | None, framework: str) -> Json:
    return follow(worker_with(framework, python), job, request, lambda progress: None)


def worker_with(framework: str, python: str | None) -> list[str]:
    python = python or python_with(framework)
    if python is None:
        raise UsageError(f"This needs {framework}. Install it, or name an interpreter that has it with --python.")
    return [python, str(BOOT_FOLDER / "run_job.py")]


def follow(worker: list[str], job: str, request: Json, on_progress: Callable[[Json], None]) -> Json:
    """`on_progress` gets the job's latest word several times a second, and once more however the job ends."""
    with tempfile.TemporaryDirectory() as folder:

        def look() -> None:
            if progress := _read(Path(folder, PROGRESS_NAME)):
                on_progress(progress)

        child = start([*worker, job, json.dumps(request), folder], stdout=sys.stderr)
        try:
            while not has_ended(child, 0.2):
                look()
        finally:
            if child.poll() is None:
                end_tree(child)
            look()
        result = _read(Path(folder, RESULT_NAME))
    if result is None:
        raise JobDied(worker[0], job, child.returncode)
    if "error" in result:
        raise UsageError(result["error"])
    return result


def _read(path: Path) -> Json | None:
    try:
        content: Json = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return content
