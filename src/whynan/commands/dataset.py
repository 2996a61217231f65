from pathlib import Path
from typing import Annotated

import typer

from whynan.commands.run import AsJson
from whynan.probe.core.base.stop_policy import FOUND_EXIT_STATUS


def dataset(
    path: Annotated[
        Path,
        typer.Argument(metavar="PATH", help="A folder, a .cfg, .data or .yaml file, an image list, or a label file."),
    ],
    gpus: Annotated[int, typer.Option(metavar="N", min=1, max=1024, help="How many GPUs Darknet trains on.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Lint Darknet and YOLO labels, images and cfg files.

    Exits with 86 if it found an error. What it finds need not be the cause of a NaN.
    """
    import json

    from whynan.dataset.lint import lint
    from whynan.render import console, dataset_lint

    result = lint(path, gpus)
    if as_json:
        typer.echo(json.dumps(result, indent=1))
    else:
        console.show(dataset_lint.findings(result), stderr=False)
    raise typer.Exit(FOUND_EXIT_STATUS if result["errors"] else 0)
