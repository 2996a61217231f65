from pathlib import Path
from typing import Annotated

import typer

from whynan.base.errors import UsageError
from whynan.commands.run import DEFAULT_OUT, AsJson, Out
from whynan.probe.core.base.stop_policy import FOUND_EXIT_STATUS

_MOST_STEPS = 100_000


def compare(
    command: Annotated[list[str], typer.Argument(metavar="SCRIPT.py ARGS | -m MODULE ARGS | -- COMMAND | DIR DIR")],
    steps: Annotated[int, typer.Option(metavar="N", min=1, max=_MOST_STEPS, help="End each run after N steps.")] = 200,
    out: Out = DEFAULT_OUT,
    as_json: AsJson = False,
) -> None:
    """Compare a script on the GPU and the CPU, or two saved runs.

    Exits with 86 if either run has a bad step, or if the losses separate.
    """
    import json

    from whynan.launch.command import resolve
    from whynan.render import console, formats, pages, run_comparison
    from whynan.report.compare_runs import compare_runs
    from whynan.report.load import load_report
    from whynan.report.run_folder import RunFolder
    from whynan.run.compare import run_on_both

    saved = [Path(word) for word in command if Path(word).is_dir() or word.endswith(".json")]
    is_saved = bool(saved) and saved[0] == Path(command[0])
    if is_saved:
        if "--json" in command:  # options after a script are the script's, but a folder takes none
            command.remove("--json")
            as_json = True
        if len(command) != 2:
            raise UsageError("Give two output folders, or one script.")
        reports = [(word, load_report(Path(word))) for word in command]
    else:
        reports = run_on_both(resolve(command), out, steps)
    comparison = compare_runs(reports)
    if as_json:
        typer.echo(json.dumps(comparison, indent=1))
    else:
        console.show(run_comparison.comparison(comparison), stderr=False)
    kept = {"kind": pages.COMPARE, **comparison, "environment": reports[0][1]["environment"]}
    kept["histories"] = [report["history"] for _, report in reports]
    # Beside saved runs, the comparison must not take the place of a run's report.
    folder = RunFolder.create(out / "comparison" if is_saved else out)
    formats.announce(folder.publish(kept, formats.draw_page))
    raise typer.Exit(FOUND_EXIT_STATUS if pages.is_fault(kept) else 0)
