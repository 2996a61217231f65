"""What a trace knows of each memory. Values are followed by their memory, so views need no ops."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ....core.base.locations import Site
from ....core.trace.graph import Input, Op, Role, Value
from ....core.trace.origin import ALLOCATIONS
from ...base import internals, measure
from ...base.summaries import bad_map, summarise


@dataclass
class _Memory:
    given: Input | None = None
    uses_weights: bool = False
    uses_batch: bool = False
    uses_data: bool = False
    drawn_at: Site | None = None
    last_writer: Op | None = None
    last_bad_writer: Op | None = None
    # The first is the one that was last written, if any was.
    views: dict[Any, Value] = field(default_factory=dict)

    def mark(self, value: Value) -> None:
        value.uses_weights, value.uses_batch = self.uses_weights, self.uses_batch
        value.uses_data, value.drawn_at = self.uses_data, self.drawn_at


class StorageMap:
    def __init__(self) -> None:
        self._memories: dict[Any, _Memory] = {}
        self._came_corrupted: set[Any] = set()

    def was_read_corrupted(self, tensor: Tensor) -> bool:
        return bool(self._came_corrupted) and _key(tensor) in self._came_corrupted

    def knows(self, tensor: Tensor) -> bool:
        return _key(tensor) in self._memories

    def given_as(self, tensor: Tensor) -> Input | None:
        return self._memories.get(internals.storage_of(tensor), _Memory()).given

    def is_only_allocated(self, tensor: Tensor) -> bool:
        memory = self._memories.get(_key(tensor))
        return memory is not None and memory.last_writer is not None and memory.last_writer.name in ALLOCATIONS

    def register(self, tensor: Tensor, given: Input) -> None:
        uses_weights = given.role in (Role.WEIGHT, Role.SLOT, Role.UNTRACED)
        uses_batch = given.role is Role.BATCH and not given.is_pattern
        uses_data = uses_batch and given.holds_data
        self._memories[_key(tensor)] = _Memory(given, uses_weights, uses_batch, uses_data, given.drawn_at)

    def value_of(self, tensor: Tensor) -> Value:
        tensor = internals.local_part(tensor)
        memory = self._memories.setdefault(_key(tensor), _Memory())
        view = _view(tensor)
        if view not in memory.views:
            value = memory.views[view] = summarise(tensor)
            value.producer = memory.last_bad_writer if value.bad else memory.last_writer
            if value.bad and value.producer is None:
                value.bad_map = bad_map(tensor)
                if value.nan or value.posinf:  # -inf alone is a mask
                    self._came_corrupted.add(_key(tensor))
            value.given = memory.given
            memory.mark(value)
        return memory.views[view]

    def write(self, op: Op, tensor: Tensor) -> Value:
        memory = self._memories.setdefault(_key(tensor), _Memory())
        value = summarise(tensor)
        for operand in op.inputs:
            memory.uses_weights |= operand.uses_weights
            memory.uses_batch |= operand.uses_batch
            memory.uses_data |= operand.uses_data
            memory.drawn_at = memory.drawn_at or operand.drawn_at
        value.producer = op
        memory.mark(value)
        memory.last_writer, memory.views = op, {_view(tensor): value}
        if value.bad:
            memory.last_bad_writer = op
        return value

    def changed_unseen(self, tensor: Tensor) -> Tensor | None:
        """A view of the tensor's memory that is no longer as the trace left it."""
        memory = self._memories.get(_key(tensor))
        view, known = next(iter(memory.views.items()), (None, None)) if memory else (None, None)
        if known is None or not isinstance(view, tuple) or view[0] != tensor.dtype or tensor.is_complex():
            return None
        with contextlib.suppress(RuntimeError):  # the memory has shrunk
            written = tensor.detach().as_strided(*view[1:])
            if not tensor.is_neg() and _figures(summarise(written)) != _figures(known):
                return written
        return None


def mark_unwritten(allocated: Tensor, spares_lone_nan: bool) -> None:
    """An allocator often hands out the very block that the last replay filled. Then filling it would change nothing."""
    if internals.storage_of(allocated) and allocated.is_floating_point() and measure.floats_of(allocated) is not None:
        left = summarise(allocated)
        if not spares_lone_nan or left.nan + left.posinf + left.neginf != 1:
            allocated.as_strided((), ()).fill_(min(2 * left.magnitude + 1, torch.finfo(allocated.dtype).max))


def _figures(value: Value) -> tuple[float, ...]:
    return value.low, value.high, value.nan, value.posinf, value.neginf


def _key(tensor: Tensor) -> Any:
    return internals.storage_of(internals.local_part(tensor)) or id(tensor)


def _view(tensor: Tensor) -> Any:
    if internals.storage_of(tensor) is None:
        return object()
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
