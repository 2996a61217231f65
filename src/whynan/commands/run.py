from pathlib import Path
from typing import Annotated

import typer

from whynan.base.errors import UsageError
from whynan.probe.core.base.settings import DEFAULT_BUDGET_SECONDS
from whynan.probe.core.base.stop_policy import AT_FINDING, NEVER, WHEN_DEAD

DEFAULT_OUT = Path("whynan-out")
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="Where report.json and the evidence go.")]


def run(
    command: Annotated[list[str], typer.Argument(metavar="SCRIPT.py ARGS | -m MODULE ARGS | -- COMMAND ARGS")],
    out: Out = DEFAULT_OUT,
    fail_fast: Annotated[bool, typer.Option("--fail-fast", help="Stop the run at the first finding.")] = False,
    no_stop: Annotated[bool, typer.Option("--no-stop", help="Never stop the run, even a dead one.")] = False,
    budget: Annotated[
        float, typer.Option(metavar="SECONDS", help="Time allowed for the experiments.")
    ] = DEFAULT_BUDGET_SECONDS,
    audit: Annotated[bool, typer.Option("--audit", help="Check the first step's ops against the CPU.")] = False,
    heal: Annotated[bool, typer.Option("--heal", help="Repair what can be repaired safely, and go on.")] = False,
    scan_all: Annotated[bool, typer.Option("--scan-all", help="After a bad record, check the whole data set.")] = False,
    recheck: Annotated[int, typer.Option(metavar="N", min=0, help="Compute one step in N again, and compare.")] = 0,
    remedies: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Apply the remedies that an earlier run saved, from step 0.")
    ] = None,
    on_finding: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Run this shell command at each finding, rollback and stop.")
    ] = None,
    log_findings: Annotated[
        bool, typer.Option("--log-findings", help="Log findings to the script's TensorBoard, W&B or MLflow run.")
    ] = False,
) -> None:
    """Watch a training run, and explain its first harmful NaN or Inf.

    The run goes on after a finding, and is stopped only once it is dead. Exits with 86 if it was stopped or
    ended with weights that are not finite; with --fail-fast or --no-stop, after any finding; else as the command does.
    A script or a module runs on the python of your PATH.
    """
    from whynan.launch.command import resolve
    from whynan.launch.signals import exit_as
    from whynan.report.healing import read_remedies
    from whynan.run.watch import run_watched

    if not budget >= 0:
        raise UsageError("--budget takes a number of seconds, 0 or more.")
    if heal and not budget:
        raise UsageError("--heal needs a diagnosis: drop --budget 0.")
    if fail_fast and no_stop:
        raise UsageError("Choose one of --fail-fast and --no-stop.")
    stop = AT_FINDING if fail_fast else NEVER if no_stop else WHEN_DEAD
    given = read_remedies(remedies) if remedies else []
    choices = {"stop": stop, "budget_seconds": budget, "audit": audit, "heal": heal, "remedies": given}
    choices |= {"scan_all": scan_all, "recheck": recheck, "log_findings": log_findings}
    exit_as(run_watched(resolve(command), out, on_finding, **choices))
