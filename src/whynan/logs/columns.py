"""What the columns of a table stand for, in the shapes that trackers export."""

import re
from pathlib import PurePath

from whynan.logs.fields import HELD_OUT, role_of

KEYS = ("key", "tag", "metric", "metric_name", "metric name", "variable", "name")
_VALUES = ("value", "metric_value", "metric value")
_SPLITS = ("split", "phase", "mode", "stage", "set", "subset", "dataset", "type", "partition", "context")
_EXTREME = re.compile(r"[_ ]{2}(?:min|max)$")

Cells = list[tuple[str, str]]


def series_in(path: str) -> str | None:
    """The loss that a file of one metric is named after, as MLflow and TensorBoard name theirs."""
    file = PurePath(path.lower())
    name = file.name.rpartition("-tag-")[2]
    role = role_of(f"{file.parent.name}/{name}" if file.parent.name in HELD_OUT else name) or role_of(file.stem)
    return {"loss": "loss", "held_out": "val_loss"}.get(role or "")


def has_value_column(names: list[str]) -> bool:
    return any(name in _VALUES for name in names) and any(name in KEYS or role_of(name) for name in names)


def without_runs(names: list[str]) -> tuple[list[str], int]:
    """The metrics of a W&B chart, whose columns are `RUN - METRIC`, and the number of runs."""
    if re.search(r"\d|: | - ", names[0]) and not any(map(_EXTREME.search, names)):
        return names, 1  # a logger's prefix
    runs: dict[str, int] = {}
    metrics = []
    for name in names:
        run, _, metric = name.rpartition(" - ")
        place = runs.setdefault(run, len(runs)) if run else 0
        metrics.append("" if _EXTREME.search(metric) else f"{metric}#{place + 1}" if place else metric)
    return metrics, len(runs)


def by_metric(cells: Cells, series: str | None) -> Cells:
    """A row with each value under its metric's name, which another cell or the file's name may hold."""
    row = dict(cells)
    value = next((name for name in _VALUES if name in row), None)
    if value and (metric := next((row[key] for key in KEYS if key in row), series)):
        text = "nan" if row.get("is_nan") in ("1", "t", "true") else row[value]  # MLflow's database stores 0 for it
        cells = [(metric, text), *(each for each in cells if each[0] != value)]
    if any(row.get(name) in HELD_OUT for name in _SPLITS):
        return [(f"val_{name}" if role_of(name) in ("loss", None) else name, cell) for name, cell in cells]
    return cells
