from pathlib import Path
from typing import Annotated

import typer

from whynan.commands.run import AsJson
from whynan.probe.core.base.stop_policy import FOUND_EXIT_STATUS

_EXIT_STATUSES = {"healthy": 0, "warning": FOUND_EXIT_STATUS, "nonfinite": FOUND_EXIT_STATUS, "unreadable": 2}


def log(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="A trainer's output, CSV, JSON Lines, trainer_state.json or a TensorBoard event file. - reads stdin.",
        ),
    ],
    as_json: AsJson = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Also save report.html and report.json here.")] = None,
) -> None:
    """Diagnose a run from its log.

    It gives the first bad step, the pattern, and the likeliest causes.
    Exits with 86 if the log shows a fault, and with 2 if it holds no loss.
    """
    import json

    from whynan.logs.files import diagnose_file
    from whynan.render import console, formats, log_diagnosis, pages
    from whynan.report.run_folder import RunFolder

    result = diagnose_file(file)
    if as_json:
        typer.echo(json.dumps(result, indent=1))
    else:
        console.show(log_diagnosis.diagnosis(result), stderr=False)
    if out is not None:
        formats.announce(RunFolder.create(out).publish({"kind": pages.LOG, **result}, formats.draw_page))
    raise typer.Exit(_EXIT_STATUSES[result["status"]])
