from pathlib import Path
from typing import Annotated

import typer

from whynan.base.errors import UsageError
from whynan.commands.run import AsJson
from whynan.probe.core.base.stop_policy import FOUND_EXIT_STATUS

Python = Annotated[str | None, typer.Option(metavar="PY", help="The interpreter that has the framework.")]
Imports = Annotated[
    list[str] | None, typer.Option("--import", metavar="MODULE", help="Import this first, for an out-of-tree device.")
]


def replay(
    capsule: Annotated[Path, typer.Argument(metavar="CAPSULE", help="A capsule.zip, or the folder that holds it.")],
    device: Annotated[
        str | None,
        typer.Option(metavar="D", help="Such as cuda:1 or cpu. By default the accelerator, if there is one."),
    ] = None,
    python: Python = None,
    imports: Imports = None,
    as_json: AsJson = False,
) -> None:
    """Repeat a saved fault on this machine.

    It needs neither the code nor the data that the fault came from. Exits with 86 if the fault shows here too.
    """
    import json

    from whynan.launch import jobs
    from whynan.probe.core.capsule import archive as capsules
    from whynan.render import capsule_replay, console
    from whynan.report.compare_replay import second_opinion

    path = capsule / capsules.NAME if capsule.is_dir() else capsule
    try:
        manifest, _ = capsules.read(str(path))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except capsules.CapsuleError as error:
        raise UsageError(f"The capsule {error}.") from None
    request = {"capsule": str(path), "device": device, "imports": imports or []}
    opinion = second_opinion(manifest, jobs.perform("replay", request, python, manifest["framework"]))
    if as_json:
        typer.echo(json.dumps(opinion, indent=1))
    else:
        console.show(capsule_replay.opinion(opinion), stderr=False)
    raise typer.Exit(FOUND_EXIT_STATUS if opinion["reproduced"] else 2 if opinion["reproduced"] is None else 0)
