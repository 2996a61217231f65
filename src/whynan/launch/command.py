"""From the user's words to a command and an environment that carries the probe."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import whynan.probe
from whynan.base.errors import UsageError
from whynan.probe.core.base.settings import Settings

BOOT_FOLDER = Path(whynan.probe.__file__).parent / "boot"


def python_on_path() -> str | None:
    return shutil.which("python") or shutil.which("python3")


def resolve(words: list[str]) -> list[str]:
    first = words[0]
    if first == "-m" and len(words) == 1:
        raise UsageError("-m needs the name of a module.")
    if first.startswith("-") and first != "-m":
        raise UsageError(f"No such option: {first}. See `whynan run --help`.")
    if first.lower().endswith(".py") and not Path(first).is_file():
        if not shutil.which(first):
            raise UsageError(f"There is no script {first}.")
    elif first == "-m" or first.lower().endswith(".py"):
        python = python_on_path()
        if python is None:
            raise UsageError(f"There is no python on PATH. Name one: whynan run -- /path/to/python {' '.join(words)}")
        return [python, *words]
    program = shutil.which(first)
    if program is None:
        raise UsageError(f"{first} is not executable." if Path(first).exists() else f"There is no command {first}.")
    if Path(first).name.startswith("python") and words[1:] and words[1].endswith(".py") and not Path(words[1]).exists():
        raise UsageError(f"There is no script {words[1]}.")
    # Windows finds a .bat or .cmd only by its full name.
    return [program if os.name == "nt" else first, *words[1:]]


def environment_with_probe(settings: Settings) -> dict[str, str]:
    search_path = os.pathsep.join(filter(None, (str(BOOT_FOLDER), os.environ.get("PYTHONPATH"))))
    return {**os.environ, **settings.to_environment(), "PYTHONPATH": search_path}


def start(command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(command, **options)
    except OSError as error:
        raise UsageError(f"Cannot start {command[0]}: {error.strerror}.") from None


def python_with(module: str) -> str | None:
    """The user's own Python if it has the module, else whynan's."""
    test = f"import importlib.util, sys; sys.path.pop(0); sys.exit(importlib.util.find_spec({module!r}) is None)"
    candidates = filter(None, (python_on_path(), sys.executable))
    return next((python for python in candidates if subprocess.run([python, "-c", test]).returncode == 0), None)
