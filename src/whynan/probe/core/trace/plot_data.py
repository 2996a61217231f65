"""Summaries of a traced step for the report's plots."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from .graph import LARGEST, Op
from .origin import ALLOCATIONS, Origin

# A map of a tensor has at most this many rows and columns.
MAP_SIZE = (32, 64)
_MOST_LAYERS = 300


def magnitudes(ops: Sequence[Op], origin: Origin | None) -> list[dict[str, Any]]:
    """The largest finite value of each layer in turn. Only what the fault's own path reached counts as bad."""
    harmed = {origin.op, *origin.path} if origin else set()
    computing = [op for op in ops if op.kind not in ALLOCATIONS and any(v.dtype in LARGEST for v in op.outputs)]
    layers = [list(members) for _, members in groupby(computing, lambda op: (op.phase, _label(op)))]
    share = max(1, math.ceil(len(layers) / _MOST_LAYERS))
    merged = ([op for layer in layers[at : at + share] for op in layer] for at in range(0, len(layers), share))
    return [_layer(members, harmed, origin) for members in merged]


def _label(op: Op) -> str:
    return op.module or (str(op.site) if op.site else op.subject.name)


def _layer(ops: list[Op], harmed: set[Op | None], origin: Origin | None) -> dict[str, Any]:
    values = [value for op in ops for value in op.outputs if value.dtype in LARGEST]
    faulty = next((op for op in ops if origin and op is origin.op), None)
    return {
        "layer": _label(faulty or ops[0]),
        "phase": (faulty or ops[0]).phase,
        "largest": max(value.magnitude for value in values),
        "dtype": min((value.dtype for value in values), key=LARGEST.__getitem__),
        "bad": any(op in harmed for op in ops),
        "origin": faulty is not None,
    }


def bad_values(origin: Origin | None) -> dict[str, Any] | None:
    producer = origin.value.producer if origin else None
    candidates = (origin.value, *(producer.outputs if producer else ())) if origin else ()
    value = next((each for each in candidates if each.bad_map), None)
    if value is None:
        return None
    rows = ["".join("#" if is_bad else "." for is_bad in row) for row in value.bad_map]
    return {"shape": list(value.shape), "count": value.nan + value.posinf + value.neginf, "rows": rows}
