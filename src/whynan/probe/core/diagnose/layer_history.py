"""The timeline's norms by layer, as a table small enough to draw."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any

from ..base.evidence import number
from ..record.timeline import Norms, Timeline

_MOST_LAYERS, _MOST_STEPS, _STEPS_BEFORE = 40, 96, 40


def table(timeline: Timeline, names: Mapping[Hashable, str], onset: int) -> dict[str, Any] | None:
    moments = [each for each in timeline.moments if each.step >= onset - _STEPS_BEFORE and each.gradients.keys]
    stride = max(1, -(-len(moments) // _MOST_STEPS))
    moments = [each for each in moments if (each.step - onset) % stride == 0]
    paths = {key: names[key].split(".")[:-1] for each in moments for key in each.gradients.keys if key in names}
    depth = max(map(len, paths.values()), default=0)
    while depth > 1 and len({tuple(path[:depth]) for path in paths.values()}) > _MOST_LAYERS:
        depth -= 1
    layer_of = {key: ".".join(path[:depth]) for key, path in paths.items()}
    layers = list(dict.fromkeys(layer_of.values()))[:_MOST_LAYERS]

    def by_layer(norms: Norms) -> list[Any]:
        sums: dict[str | None, float] = {}
        for key, value in zip(*norms):
            sums[layer_of.get(key)] = math.hypot(sums.get(layer_of.get(key), 0.0), value)
        return [number(float(f"{sums[layer]:.5g}")) if layer in sums else None for layer in layers]

    columns = {name: [by_layer(getattr(each, name)) for each in moments] for name in ("gradients", "weights")}
    return {"layers": layers, "steps": [each.step for each in moments], **columns} if layers else None
