"""The page's plots, as SVG that takes its colours from the page."""

import io
import logging
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from whynan.base.schema import Json
from whynan.probe.core.trace.graph import LARGEST
from whynan.render.console import plain
from whynan.render.pages import Page
from whynan.render.plots import bad_record, layers

# Stand-ins, which the SVG gets as the page's CSS variables.
_INK, _FIRST, _SECOND, _BAD, _GRID = "#000001", "#000002", "#000003", "#000004", "#000005"
_VARIABLES = {_INK: "dim", _FIRST: "first", _SECOND: "second", _BAD: "bad", _GRID: "rule"}
_STYLE: Any = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
    **{"axes.edgecolor": _GRID, "grid.color": _GRID, "axes.spines.top": False, "axes.spines.right": False},
    **{"svg.fonttype": "none", "font.size": 9, "text.parse_math": False, "text.usetex": False, "legend.frameon": False},
}
_SERIES = {
    "loss": "Loss",
    "gradient_norm": "Gradient norm",
    "weight_norm": "Weight norm",
    "learning_rate": "Learning rate",
}
_LEGEND: Any = {"fontsize": 8, "loc": "lower center", "bbox_to_anchor": (0.45, 0.98), "ncols": 3}
_MOST_POINTS = 1000
_MOST_MARKS = 200
_LOGARITHMIC_FROM = 100


class Plot(NamedTuple):
    title: str
    caption: str
    svg: str


def plots_of(page: Page) -> list[Plot]:
    # Matplotlib announces its font cache, and each glyph that its own font lacks. The browser draws the text.
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
    with rc_context(_STYLE), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        figures = [
            *bad_record.figures_of(page.comparison, _FIRST, _BAD),
            *layers.figures_of(page.layers, page.onset, _BAD),
        ]
        records = [Plot(title, caption, _svg(figure.axes[0], title)) for title, caption, figure in figures]
        return [*records, *_over_steps(page), *_by_layer(page.magnitudes), *_in_tensor(page.bad_values)]


def _over_steps(page: Page) -> Iterator[Plot]:
    bad_steps = sorted({int(step) for _, steps in page.histories.values() for step in steps})
    for series, title in _SERIES.items():
        curves = {name: _points(history, series) for name, (history, _) in page.histories.items()}
        curves = {name: points for name, points in curves.items() if np.isfinite(points[1]).any()}
        if not curves:
            continue
        axes = _axes("step")
        values = np.concatenate([values[np.isfinite(values)] for _, values in curves.values()])
        is_logarithmic = values.min() > 0 and values.max() > _LOGARITHMIC_FROM * values.min()
        for (name, (steps, curve)), colour, style in zip(curves.items(), (_FIRST, _SECOND), ("-", "--"), strict=False):
            shown = np.log10(curve) if is_logarithmic else curve
            axes.plot(
                steps,
                shown,
                style,
                color=colour,
                linewidth=1.4,
                label=plain(name).plain,
                marker="." * (len(steps) < 30),
            )
        marks = bad_steps[:: max(1, len(bad_steps) // _MOST_MARKS)]
        axes.vlines(
            marks, 0, 1, _BAD, transform=axes.get_xaxis_transform(), linewidth=1, alpha=0.8 if len(marks) < 5 else 0.3
        )
        if page.onset is not None:
            axes.axvline(page.onset, color=_BAD, linewidth=1, linestyle=":")
        if is_logarithmic:
            _label_powers(axes)
        if len(curves) > 1:
            axes.legend(**_LEGEND)
        yield Plot(title, "Red lines mark the bad steps." * bool(marks and series == "loss"), _svg(axes, series))


def _points(history: Json, series: str) -> tuple[Any, Any]:
    """A long run keeps the lowest and the highest value of each stretch, so that no spike is lost."""
    if series not in history:
        return np.empty(0), np.empty(0)
    steps, values = history["step"], np.array(history[series], float)
    # The weight norm counts the finite weights only, and is 0 once none is left.
    values = np.where((np.abs(values) < 1e300) & ((values != 0) | (series != "weight_norm")), values, np.nan)
    if len(steps) <= _MOST_POINTS:
        return np.array(steps, float), values
    starts = np.linspace(0, len(steps), _MOST_POINTS // 2, endpoint=False).astype(int)
    extremes = np.stack([np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)], 1)
    return np.array([steps[start] for start in starts], float).repeat(2), extremes.ravel()


def _by_layer(layers: list[Json]) -> Iterator[Plot]:
    if not layers:
        return
    axes, places = _axes("layers, in the order in which they ran"), np.arange(len(layers))
    sizes = np.log10([float(layer["largest"]) or np.nan for layer in layers])
    limits = np.log10([LARGEST[layer["dtype"]] for layer in layers])
    limits = np.where(limits > np.nanmax([*sizes, 39]) + 20, np.nan, limits)  # float64's would flatten the rest
    bad = np.array([bool(layer["bad"]) for layer in layers])
    axes.plot(places, limits, "--", drawstyle="steps-mid", color=_INK, linewidth=1, label="the dtype's limit")
    axes.plot(places, sizes, ".-", color=_FIRST, linewidth=1.2, markersize=4, label="largest finite value")
    axes.plot(places[bad], np.where(np.isnan(sizes), limits, sizes)[bad], "x", color=_BAD, label="holds the NaN or Inf")
    caption = ""
    for at, layer in enumerate(layers):
        if layer["origin"]:
            axes.axvline(at, color=_BAD, linewidth=1)
            caption = f"It began at the red line: {layer['layer']}, in the {layer['phase']} pass."
    _label_powers(axes)
    axes.legend(**_LEGEND, columnspacing=0.8, handlelength=1.3)
    yield Plot("Magnitudes, layer by layer", caption, _svg(axes, "layers"))


def _in_tensor(found: Json | None) -> Iterator[Plot]:
    if not found or not found["shape"]:
        return
    shape, grid = found["shape"], np.array([[mark == "#" for mark in row] for row in found["rows"]])
    height, width = int(shape[0]), int(np.prod(shape[1:]))
    axes, tall, wide = (
        _axes("the other axes, flattened" if shape[1:] else ""),
        height / len(grid),
        width / grid.shape[1],
    )
    for at, row in enumerate(grid):
        edges = np.flatnonzero(np.diff(row, prepend=False, append=False)).reshape(-1, 2)
        spans = [(start * wide - 0.5, (end - start) * wide) for start, end in edges]
        axes.broken_barh(spans, (at * tall - 0.5, tall), color=_BAD, linewidth=0.3)
    axes.spines[:].set_visible(True)
    axes.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5), ylabel="first axis")
    axes.yaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))
    caption = f"{found['count']:,} in the tensor where it began, of shape {list(shape)}."
    yield Plot("Where the bad values are", caption, _svg(axes, "tensor"))


def _axes(x_label: str) -> Axes:
    axes = Figure((4.4, 2.4)).add_axes((0.15, 0.18, 0.82, 0.7))
    axes.set_xlabel(x_label)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(4))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:.4g}"))
    return axes


def _label_powers(axes: Axes) -> None:
    """Exponents are plotted as they are, since a log axis overflows on the values of a run that blew up."""
    axes.yaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(lambda power, _: f"{10**power:g}" if abs(power) < 4 else f"1e{power:.0f}")


def _svg(axes: Axes, name: str) -> str:
    figure, drawn = axes.get_figure(root=True), io.StringIO()
    assert figure is not None
    with rc_context({"svg.hashsalt": name}):
        figure.savefig(
            drawn, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    svg = "<svg" + drawn.getvalue().partition("<svg")[2]
    svg = re.sub(r"<style.*?</style>| id=\"[a-zA-Z.]+\d*_\d+\"", "", svg, flags=re.DOTALL)
    return re.sub(r"(?<=: )#00000[1-5]", lambda colour: f"var(--{_VARIABLES[colour[0]]})", svg)
