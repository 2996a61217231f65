"""Have the user's interpreter do work that needs a framework."""

import json
import sys
import tempfile
from pathlib import Path

from whynan.errors import UsageError
from whynan.launch.command import BOOT_FOLDER, python_with, start
from whynan.store import Json


def perform(job: str, request: Json, python: str | None, framework: str) -> Json:
    python = python or python_with(framework)
    if python is None:
        raise UsageError(f"This needs {framework}. Install it, or name an interpreter that has it with --python.")
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "result.json")
        command = [python, str(BOOT_FOLDER / "run_job.py"), job, json.dumps(request), str(answer)]
        with start(command, stdout=sys.stderr) as child:
            status = child.wait()
        if not answer.exists() or not answer.stat().st_size:
            raise UsageError(f"{python} ended with status {status} before the {job} was done.")
        result: Json = json.loads(answer.read_bytes())
    if "error" in result:
        raise UsageError(result["error"])
    return result
