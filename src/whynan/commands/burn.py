from enum import Enum
from typing import Annotated

import typer

from whynan.base.errors import UsageError
from whynan.commands.replay import Imports, Python
from whynan.commands.run import DEFAULT_OUT, AsJson, Out
from whynan.probe.core.base.stop_policy import FOUND_EXIT_STATUS

_MOST_MINUTES = 7 * 24 * 60
_INTERRUPTED_EXIT_STATUS = 130


class Engine(str, Enum):
    torch = "torch"
    opencl = "opencl"


def burn(
    minutes: Annotated[float, typer.Option(metavar="N", help="How long to test, such as 0.5 or 60.")] = 5,
    device: Annotated[
        list[str] | None,
        typer.Option(metavar="D", help="Such as cuda:1 or opencl:0; may be repeated. By default every accelerator."),
    ] = None,
    engine: Annotated[Engine | None, typer.Option(help="By default torch, if it is installed.")] = None,
    python: Python = None,
    imports: Imports = None,
    out: Out = DEFAULT_OUT,
    as_json: AsJson = False,
) -> None:
    """Stress-test GPUs against known answers.

    It checks their memory, arithmetic and links.
    Exits with 86 if a result was wrong. It takes most of the free memory, so stop other work on the devices first.
    """
    import json

    from whynan.burn import session
    from whynan.render import burn_test, console, formats, pages
    from whynan.report.run_folder import RunFolder

    if not 0 < minutes <= _MOST_MINUTES:
        raise UsageError(f"--minutes takes a number above 0, and at most {_MOST_MINUTES:,}.")
    name, worker = session.choose_engine(engine and engine.value, python, imports or [])
    request = {"devices": device or [], "seconds": minutes * 60, "imports": imports or []}
    run = RunFolder.create(out)
    folder = run.path
    try:
        with burn_test.progress(minutes * 60) as show_progress:
            result = session.burn(name, worker, request, show_progress)
    except (UsageError, KeyboardInterrupt):
        folder.rmdir()
        raise
    as_text = json.dumps(result, indent=1)
    if as_json:
        typer.echo(as_text)
    else:
        console.show(burn_test.outcome(result), stderr=False)
    try:
        (folder / "burn.json").write_text(as_text, encoding="utf-8")
        (folder / "burn.txt").write_text(burn_test.for_the_vendor(result), encoding="utf-8")
        console.say(f"For the vendor: {out / folder.relative_to(out.absolute()) / 'burn.txt'}")
    except OSError as error:
        formats.announce(error)
    else:
        formats.announce(
            run.publish({"kind": pages.BURN, **result}, formats.draw_page if result["status"] == "failed" else None)
        )
    unfinished = _INTERRUPTED_EXIT_STATUS if result["interrupted"] else UsageError.exit_status
    raise typer.Exit({"passed": 0, "failed": FOUND_EXIT_STATUS, "incomplete": unfinished}[result["status"]])
