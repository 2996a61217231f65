"""A bad record's faulty field beside a normal record's, as an image, a signal or a row of a table."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from whynan.base.schema import Json

_CELLS_IN_A_LINE, _FEWEST_LINES = 7, 3


def figures_of(comparison: Json | None, ink: str, bad: str) -> Iterator[tuple[str, str, Figure]]:
    """Each with its title and its caption."""
    for field in comparison["fields"] if comparison else ():
        drawings = field["drawings"]
        if not drawings:
            continue
        figure, is_image = Figure((4.4, 2.4), layout="constrained"), drawings[0]["kind"] == "image"
        panels = figure.subplots(*((1, 2) if is_image else (2, 1)), squeeze=False).ravel()
        for axes in panels[len(drawings) :]:
            axes.remove()
        for axes, drawing, title in zip(panels, drawings, ("bad", "normal"), strict=False):
            axes.set_title(title, loc="left", fontsize=9)
            values, marks = np.array(drawing["values"], float), np.array(drawing["marks"], int)
            {"image": _image, "signal": _signal, "row": _row}[drawing["kind"]](axes, drawing, values, marks, ink, bad)
        yield f"The field {field['name']}", f"In the bad record, {field['wrong']}.", figure


def _image(axes: Any, drawing: Json, values: Any, marks: Any, ink: str, bad: str) -> None:
    axes.imshow(np.ma.masked_invalid(values).reshape(-1, drawing["width"]), cmap="gray", interpolation="none")
    marked = np.zeros((len(values), 4))
    marked[marks] = 0.9, 0.1, 0.1, 1
    axes.imshow(marked.reshape(-1, drawing["width"], 4), interpolation="none")
    axes.set_axis_off()


def _signal(axes: Any, drawing: Json, values: Any, marks: Any, ink: str, bad: str) -> None:
    places = np.arange(len(values)) * drawing["stride"]
    axes.plot(places, np.where(np.abs(values) < 1e300, values, np.nan), color=ink, linewidth=1)
    axes.vlines(places[marks], 0, 1, bad, transform=axes.get_xaxis_transform(), linewidth=2)


def _row(axes: Any, drawing: Json, values: Any, marks: Any, ink: str, bad: str) -> None:
    for at, value in enumerate(values):
        line, place = divmod(at, _CELLS_IN_A_LINE)
        style = {"color": bad, "weight": "bold"} if at in marks else {}
        axes.text(place + 0.94, line + 0.55, _short(value), ha="right", va="center", fontsize=7.5, **style)
        edge = {"edgecolor": bad, "zorder": 2} if at in marks else {"edgecolor": rcParams["grid.color"]}
        axes.add_patch(Rectangle((place, line), 1, 1, fill=False, clip_on=False, linewidth=0.8, **edge))
    axes.set(xlim=(0, _CELLS_IN_A_LINE), ylim=(max(_FEWEST_LINES, -(-len(values) // _CELLS_IN_A_LINE)), 0))
    axes.set_axis_off()


def _short(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e4 else re.sub(r"e\+?(-?)0?", r"e\1", f"{value:.3g}")
