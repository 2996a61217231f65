from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from whynan.errors import UsageError
from whynan.probe.core.settings import FOUND_EXIT_STATUS


class Format(str, Enum):
    terminal = "terminal"
    json = "json"


def report(
    places: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="An output folder; for a job on several machines, each one's."),
    ],
    style: Annotated[Format, typer.Option("--format")] = Format.terminal,
) -> None:
    """Show a saved run again, merging the folders of all its ranks.

    Exits with 86 if the run had a fault.
    """
    import json

    from whynan.render import console, terminal
    from whynan.saved import open_report

    try:
        merged = open_report(places)
        if style is Format.json:
            typer.echo(json.dumps(merged, indent=1))
        else:
            console.show(terminal.saved_run(merged), stderr=False)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"What is saved in {places[0]} is damaged ({type(error).__name__}: {error}).") from None
    raise typer.Exit(FOUND_EXIT_STATUS if merged["status"] == "nonfinite" else 0)
