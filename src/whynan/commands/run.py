from pathlib import Path
from typing import Annotated

import typer

from whynan.errors import UsageError
from whynan.probe.core.settings import DEFAULT_BUDGET_SECONDS

DEFAULT_OUT = Path("whynan-out")
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="Where report.json and the evidence go.")]


def run(
    command: Annotated[list[str], typer.Argument(metavar="SCRIPT.py ARGS | -m MODULE ARGS | -- COMMAND ARGS")],
    out: Out = DEFAULT_OUT,
    no_stop: Annotated[
        bool, typer.Option("--no-stop", help="Report the first bad step and let the run go on.")
    ] = False,
    budget: Annotated[
        float, typer.Option(metavar="SECONDS", help="Time allowed for the experiments.")
    ] = DEFAULT_BUDGET_SECONDS,
    audit: Annotated[bool, typer.Option("--audit", help="Check the first step's ops against the CPU.")] = False,
    heal: Annotated[bool, typer.Option("--heal", help="Repair what can be repaired safely, and go on.")] = False,
    remedies: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Apply the remedies that a healed run saved, from step 0.")
    ] = None,
) -> None:
    """Watch a training run, and explain its first harmful NaN or Inf.

    Exits with 86 if it found one and did not heal it, else as the command does.
    A script or a module runs on the python of your PATH.
    """
    from whynan.healed import read_remedies
    from whynan.launch.command import resolve
    from whynan.launch.signals import exit_as
    from whynan.launch.watched import run_watched

    if not budget >= 0:
        raise UsageError("--budget takes a number of seconds, 0 or more.")
    if heal and (no_stop or not budget):
        raise UsageError("--heal needs a diagnosis and stops at what it cannot repair: drop --no-stop and --budget 0.")
    given = read_remedies(remedies) if remedies else []
    choices = {"stop": not no_stop, "budget_seconds": budget, "audit": audit, "heal": heal, "remedies": given}
    exit_as(run_watched(resolve(command), out, **choices))
