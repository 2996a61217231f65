"""The command line. Each command imports its machinery when it runs, so that start-up stays quick."""

import io
import sys
from typing import Annotated

import typer

from whynan import __version__
from whynan.base.errors import UsageError
from whynan.commands.burn import burn
from whynan.commands.compare import compare
from whynan.commands.dataset import dataset
from whynan.commands.demo import demo
from whynan.commands.env import env
from whynan.commands.log import log
from whynan.commands.replay import replay
from whynan.commands.report import report
from whynan.commands.run import run

# What follows the script's name belongs to the script.
_PASS_THROUGH = {"allow_interspersed_args": False, "ignore_unknown_options": True}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(context_settings=_PASS_THROUGH)(run)
app.command()(demo)
app.command()(replay)
app.command()(report)
app.command()(log)
app.command()(env)
app.command()(burn)
app.command()(dataset)
app.command(context_settings=_PASS_THROUGH)(compare)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"whynan {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Catch the first harmful NaN of a training run, experiment on that step, and say why it happened."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows a pipe or a file has a small code page, and a name that it lacks must not cost the verdict.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # On Windows, Click would otherwise expand wildcards and variables in the script's arguments.
        app(prog_name="whynan", windows_expand_args=False)
    except UsageError as error:
        from whynan.probe.core.base.evidence import masked
        from whynan.render.console import say

        say(masked(str(error)))
        sys.exit(error.exit_status)
