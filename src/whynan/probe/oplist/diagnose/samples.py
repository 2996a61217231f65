"""Experiments on the batch. Samples run along the first axis."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ...core.base.errors import NotRun
from ...core.replay.changes import Change, WithoutSamples
from ...core.replay.protocols import RecordedStep
from ...core.replay.results import OUTLIER_FACTOR, Batch
from ...core.trace.graph import Role, Value
from ...core.trace.origin import Origin
from ..base import arrays
from ..base.nodes import Cell
from ..replay.walk import Intervention


class Inputs(Intervention):
    """Collects the batch as a replay takes it."""

    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}

    def given(self, cell: Cell, device: str) -> Cell:
        if cell.given is not None and _is_batch(cell) and cell.data.size:
            self.arrays[cell.given.name] = cell.data
        return cell

    def describe(self, origin: Origin | None) -> Batch:
        """Replicas can have shards of different sizes, so the one that counts is the one that the fault came from."""
        lengths = [len(data) for data in self.arrays.values()]
        size = (origin and _batch_behind(origin.value)) or max(lengths, key=lengths.count, default=0)
        nonfinite: dict[str, list[int]] = {}
        outliers: set[int] = set()
        for name, data in self.arrays.items():
            if len(data) != size or not arrays.is_float(data):
                continue
            sizes = np.abs(arrays.numbers_of(data)).reshape(size, -1).max(1)
            if not np.isfinite(sizes).all():
                nonfinite[name] = np.flatnonzero(~np.isfinite(sizes)).tolist()
            elif np.median(sizes) > 0:
                outliers.update(np.flatnonzero(sizes > OUTLIER_FACTOR * np.median(sizes)).tolist())
        return Batch(size, nonfinite, sorted(outliers))


def _batch_behind(value: Value) -> int | None:
    lengths, unvisited, seen = [], [value], {value}
    while unvisited:
        value = unvisited.pop()
        if value.producer is None and value.uses_batch and value.shape:
            lengths.append(value.shape[0])
        fresh = [v for v in value.producer.inputs if v.uses_batch and v not in seen] if value.producer else []
        seen.update(fresh)
        unvisited += fresh
    return max(lengths, key=lengths.count, default=None)


def _is_batch(cell: Cell) -> bool:
    is_array = isinstance(cell.data, np.ndarray) and cell.data.ndim > 0
    return is_array and cell.given is not None and cell.given.role is Role.BATCH


def order_without(size: int, samples: tuple[int, ...]) -> Any:
    others, order = sorted(set(range(size)) - set(samples)), np.arange(size)
    order[list(samples)] = [others[i % len(others)] for i in range(len(samples))]
    return order


def order_for(batch: Change | None, recorded: RecordedStep) -> Any:
    """For a step that is redone as a compiled whole."""
    if not isinstance(batch, WithoutSamples):
        raise NotRun("no good sample is left to take the others' places")
    return order_without(recorded.batch().size, batch.samples)


class SamplesReplaced(Intervention):
    """Other samples take the suspects' places, so that every shape stays the same."""

    def __init__(self, size: int, samples: tuple[int, ...]) -> None:
        self._order = order_without(size, samples)

    def given(self, cell: Cell, device: str) -> Cell:
        fits = _is_batch(cell) and len(cell.data) == len(self._order)
        return replace(cell, data=cell.data[self._order]) if fits else cell
