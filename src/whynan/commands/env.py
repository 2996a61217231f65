import sys
from pathlib import Path
from typing import Annotated

import typer

from whynan.base.errors import UsageError
from whynan.commands.replay import Python
from whynan.commands.run import AsJson
from whynan.probe.core.base.stop_policy import FOUND_EXIT_STATUS

_MOST_BYTES = 4_000_000


def env(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[FILE]...",
            help="Output of nvidia-smi, nvcc, collect_env, pip, conda, dmesg or a training's start; - for stdin.",
        ),
    ] = None,
    python: Python = None,
    as_json: AsJson = False,
) -> None:
    """Check that the driver, CUDA, frameworks and GPUs fit together.

    It checks this machine, or the one that the files describe. Exits with 86 if there is an error or a warning.
    """
    import json

    from whynan.launch.command import python_on_path
    from whynan.render import console, stack
    from whynan.stack import audit

    if files and python:
        raise UsageError("--python is for auditing this machine. Give it or files, not both.")
    if files:
        result = audit.report_on_text("\n".join(map(_read, files)))
        if not result["found"] and not result["problems"]:
            raise UsageError(
                f"Found no GPU, driver, CUDA or framework version in {', '.join(map(_name, files))}. "
                "Give the output of nvidia-smi, `python -m torch.utils.collect_env`, `pip list` or `conda list`."
            )
    else:
        result = audit.report_on_machine(python or python_on_path() or sys.executable)
    if as_json:
        typer.echo(json.dumps(result, indent=1))
    else:
        console.show(stack.audit(result), stderr=False)
    raise typer.Exit(FOUND_EXIT_STATUS if any(problem["severity"] != "hint" for problem in result["problems"]) else 0)


def _name(file: Path) -> str:
    return "the standard input" if str(file) == "-" else str(file)


def _read(file: Path) -> str:
    from whynan.base.text import read_text, text_of

    if str(file) != "-":
        text = read_text(file, _MOST_BYTES)
    else:
        text = text_of(sys.stdin.buffer, "The standard input", _MOST_BYTES)
    if not text.strip():
        raise UsageError(f"There is nothing in {_name(file)}.")
    return text
