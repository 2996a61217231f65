"""Which floats come of what a model computed outside the graph. It outlasts the window.

A rollout or a table of pseudo-labels is read many steps later, and would pass for data.
"""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from ...core.base.locations import Where
from ..base import compat, internals
from .calls import Call, Held

# Ids recur, so a new mark mostly takes the place of a dead one. Frequent sweeps would set off the garbage collector.
_FEWEST_SWEPT, _MOST_KEPT = 1 << 13, 1 << 16


class _Mark(weakref.ref):  # type: ignore[type-arg]
    __slots__ = ("model",)
    model: Where


class Lineage:
    def __init__(self) -> None:
        # By the tensor's id.
        self.marks: dict[int, _Mark] = {}
        self._sweep_at = _FEWEST_SWEPT

    def model_behind(self, held: Held) -> Where | None:
        """Where it was called."""
        marks = map(self.marks.get, (held.identity, id(internals.base_of(held.tensor))))
        return next((mark.model for mark in marks if mark is not None and mark() is not None), None)

    def note_call(self, call: Call) -> None:
        read, model = [held.identity for held in call.held], None
        if call.modules is not None and call.modules.has_parameters:
            model = None if compat.swaps_tensors() else call.where  # a weak reference bars a swap
        else:
            for mark in map(self.marks.get, read):
                if mark is not None and mark() is not None:
                    model = mark.model
        if model is None:
            return
        for result in call.results.values():
            if call.writes:
                self._mark(internals.base_of(result.tensor), model)
            if call.writes or result.identity not in read:
                self._mark(result.tensor, model)

    def note_unrecorded(self, operands: tuple[Any, ...], results: tuple[Any, ...]) -> None:
        """A distribution is marked as its parameters are, and hands that on to its samples."""
        for mark in map(self.marks.get, map(id, operands)):
            if mark is not None and mark() is not None:
                for result in results:
                    self._mark(result, mark.model)
                return

    def _mark(self, value: Any, model: Where) -> None:
        is_float = type(value) is Tensor and value.is_floating_point() and not value.requires_grad
        if not (is_float or isinstance(value, Distribution)):
            return
        mark = self.marks[id(value)] = _Mark(value)
        mark.model = model
        if len(self.marks) > self._sweep_at:
            alive = [key for key, mark in self.marks.items() if mark() is not None][-_MOST_KEPT:]
            self.marks = dict(zip(alive, map(self.marks.__getitem__, alive)))
            self._sweep_at = max(_FEWEST_SWEPT, 2 * len(alive))
