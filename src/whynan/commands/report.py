from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from whynan.base.errors import UsageError
from whynan.probe.core.base.stop_policy import FOUND_EXIT_STATUS


class Format(str, Enum):
    terminal = "terminal"
    html = "html"
    markdown = "markdown"
    json = "json"


def report(
    places: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="An output folder; for a job on several machines, each one's."),
    ],
    style: Annotated[Format, typer.Option("--format", help="markdown is made for a bug report.")] = Format.terminal,
) -> None:
    """Show a saved result again, or a run in progress.

    It takes a run, comparison, log or burn test, and merges the folders of all its ranks.
    Exits with 86 if it had a fault.
    """
    from whynan.render import formats, pages
    from whynan.report.load import open_report

    try:
        saved = open_report(places)
        formats.write(saved, style.value, places[0] if places[0].is_dir() else places[0].parent)
        is_fault = pages.is_fault(saved)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UsageError(f"What is saved in {places[0]} is damaged ({type(error).__name__}: {error}).") from None
    raise typer.Exit(FOUND_EXIT_STATUS if is_fault else 0)
