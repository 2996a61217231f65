"""The norms of each layer over time, as heat maps."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from whynan.base.schema import Json
from whynan.render.console import plain

_MOST_LABELS, _LONGEST_LABEL = 12, 22
_DECADES = 3


def figures_of(history: Json | None, onset: int | None, bad: str) -> Iterator[tuple[str, str, Figure]]:
    if not history or onset is None or len(history["steps"]) < 2:
        return
    steps = np.array(history["steps"])
    gradients, weights = (np.array(history[name], float).T for name in ("gradients", "weights"))
    moves = np.abs(np.diff(weights, prepend=np.nan))
    for title, norms in (("Gradient norm", gradients), ("Weight norm", weights), ("Change of the weight norm", moves)):
        before = np.nanmedian(norms[:, steps < max(onset, steps[1] + 1)], axis=1, keepdims=True)
        # A layer that was frozen has no past but its first value.
        first = np.take_along_axis(norms, np.isfinite(norms).argmax(1)[:, None], 1)
        ratios = np.log10(norms / np.where(before > 0, before, first))
        if not np.isfinite(ratios).any():
            continue
        figure = Figure((4.4, 2.4), layout="constrained")
        axes = figure.subplots()
        extent = steps[0] - 0.5, steps[-1] + 0.5, len(norms) - 0.5, -0.5
        shown = np.clip(ratios, 0, _DECADES)
        image = axes.imshow(shown, "viridis", aspect="auto", interpolation="none", vmin=0, vmax=_DECADES, extent=extent)
        axes.axvline(onset, color=bad, linewidth=1.5)
        places = range(0, len(norms), -(-len(norms) // _MOST_LABELS))
        axes.set_yticks(places, [plain(history["layers"][at][-_LONGEST_LABEL:]).plain for at in places], fontsize=7)
        axes.set_xlabel("step")
        bar = figure.colorbar(image, ticks=range(_DECADES + 1))
        bar.set_ticklabels([f"{10**power:,}x" for power in range(_DECADES + 1)])
        yield (
            f"{title}, by layer",
            "Against each layer's own history. The red line marks where the blow-up began.",
            figure,
        )
