"""Find the step's inputs in a loader's batch by their values, and put another batch in their place."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any, Callable

import numpy as np

from ...core.base.errors import NotRun
from ...core.data import sources
from ...core.replay.changes import OtherBatch
from ..base.nodes import Cell
from ..replay.walk import Intervention

# Fewer values than this can agree by chance.
_FEWEST_VALUES = 16


def find_delivery(
    inputs: dict[str, Any], load: Callable[[sources.Delivery], list[Any]]
) -> tuple[sources.Delivery, dict[str, int]] | None:
    """The latest batch that holds some of the inputs, and by name the place of each among its arrays."""
    for delivery in reversed(list(sources.recent)):
        if delivery.source.is_stream:
            continue
        with contextlib.suppress(NotRun):
            arrays = load(delivery)
            slots = {name: at for name, data in inputs.items() for at, each in enumerate(arrays) if _holds(each, data)}
            if slots and (len(slots) == len(inputs) or sum(inputs[name].size for name in slots) >= _FEWEST_VALUES):
                return delivery, slots
    return None


def _like(array: Any, data: Any) -> Any:
    try:
        return np.asarray(array).astype(data.dtype).reshape(data.shape)
    except (TypeError, ValueError):
        return None


def _holds(array: Any, data: Any) -> bool:
    same = _like(array, data)
    return (
        same is not None and same.tobytes() == data.tobytes() and bool((data != data.flat[0]).any() or data.size == 1)
    )


class BatchReplaced(Intervention):
    def __init__(self, batch: OtherBatch, inputs: dict[str, Any], slots: dict[str, int]) -> None:
        if any(len(data) == len(batch.delivery.indices) and name not in slots for name, data in inputs.items()):
            raise NotRun("the script changes the batch before the step, or loads it differently each time")
        self._arrays = {
            name: _like(batch.arrays[at], inputs[name]) for name, at in slots.items() if at < len(batch.arrays)
        }
        if any(self._arrays.get(name) is None for name in slots):
            raise NotRun("other records give a batch of another shape")

    def given(self, cell: Cell, device: str) -> Cell:
        data = self._arrays.get(cell.given.name) if cell.given else None
        return cell if data is None else replace(cell, data=data)
