"""A loss curve in characters. Plain ASCII, so that it survives any console and any paste."""

import math

from rich.text import Text

from whynan.base.schema import Json

_HEIGHT = 7
_WIDTH = 60
_LOGARITHMIC_FROM = 100


def curve(points: list[Json]) -> list[Text]:
    share = math.ceil(len(points) / _WIDTH)
    columns = [points[start : start + share] for start in range(0, len(points), share)]
    losses = [max((each["loss"] for each in column if each["loss"] is not None), default=None) for column in columns]
    finite = [loss for loss in losses if loss is not None]
    gap = " " * min(2, _WIDTH // len(columns) - 1)
    rows = []
    if any(each["bad"] for each in points):
        marks = gap.join("x" if any(each["bad"] for each in column) else " " for column in columns)
        rows.append(_row("NaN/inf", marks, "red"))
    if finite:
        low, high = min(finite), max(finite)
        is_logarithmic = low > 0 and high > _LOGARITHMIC_FROM * low
        levels = [None if loss is None else _level(loss, low, high, is_logarithmic) for loss in losses]
        labels = {_HEIGHT // 2: "(log)" * is_logarithmic, _HEIGHT - 1: f"{high:.3g}", 0: f"{low:.3g}"}
        for level in reversed(range(_HEIGHT if high > low else 1)):
            rows.append(_row(labels.get(level, ""), gap.join("*" if at == level else " " for at in levels), "cyan"))
    width = len(gap.join("-" * len(columns)))
    first, last = ("" if each["step"] is None else str(each["step"]) for each in (points[0], points[-1]))
    rows.append(Text(f"{'':>9} +{'-' * width}", "dim"))
    if first and last:
        rows.append(Text(f"{'step':>9}  {first} {last:>{max(width - len(first) - 1, 1)}}", "dim"))
    return rows


def _level(loss: float, low: float, high: float, is_logarithmic: bool) -> int:
    loss, low, high = (math.log(each) if is_logarithmic else each / 2 for each in (loss, low, high))
    return round((loss - low) / (high - low) * (_HEIGHT - 1)) if high > low else 0


def _row(label: str, marks: str, style: str) -> Text:
    return Text.assemble((f"{label:>9} |", "dim"), (marks, style))
