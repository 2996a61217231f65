"""Which tensors a loader delivered, and which were made of those."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.data.sources import Delivery
from ..base import internals

MOVES = frozenset({"to", "cuda", "cpu", "pin_memory", "clone", "contiguous", "detach", "float", "half", "long"})


class Source(NamedTuple):
    delivery: Delivery
    # Its place among the batch's arrays, and their count. None for a tensor that was computed from them.
    slot: tuple[int, int] | None
    device: torch.device
    dtype: torch.dtype


class _Mark(weakref.ref):  # type: ignore[type-arg]
    __slots__ = ("key", "source", "version")
    key: int
    source: Source
    version: int


class BatchMarks:
    def __init__(self) -> None:
        # By the tensor's id. An attribute on the tensor would be pickled and copied with it.
        self.marks: dict[int, _Mark] = {}

    def deliver(self, delivery: Delivery, arrays: Sequence[Any]) -> None:
        for slot, tensor in enumerate(arrays):
            self._mark(tensor, delivery, (slot, len(arrays)))

    def source_of(self, tensor: Tensor) -> Source | None:
        mark = self.marks.get(id(tensor))
        if mark is None:
            return None
        return mark.source if mark.version == internals.version_of(tensor) else mark.source._replace(slot=None)

    def derive(self, results: Iterable[Tensor], source: Source, is_move: bool) -> None:
        for tensor in results:
            if id(tensor) not in self.marks:
                self._mark(tensor, source.delivery, source.slot if is_move else None)

    def _mark(self, tensor: Any, delivery: Delivery, slot: tuple[int, int] | None) -> None:
        if isinstance(tensor, Tensor) and not tensor.requires_grad:
            mark = self.marks[id(tensor)] = _Mark(tensor, self._drop)
            mark.key, mark.version = id(tensor), internals.version_of(tensor)
            mark.source = Source(delivery, slot, tensor.device, tensor.dtype)

    def _drop(self, mark: Any) -> None:
        self.marks.pop(mark.key, None)
