"""Which models, and which copies of them, belong to the training state."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..base import internals, measure
from ..detect.buffers import copied_buffers
from ..record.calls import Call
from ..record.optimizers import Optimizers
from .training_state import Finder, State, member_of

# The modules that were made by copying, by their ids.
copied: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


class Models:
    """The modules that the latest steps trained."""

    def __init__(self, optimizers: Optimizers) -> None:
        self._optimizers = optimizers
        self.scaler: weakref.ref[Any] | None = None
        self._roots: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        # A bad forward pass corrupts running statistics before anything shows it. These are from just before.
        self._earlier_buffers: dict[tuple[int, str], Tensor] = {}

    def note(self, calls: Sequence[Call], is_bad: bool) -> None:
        for call in calls:
            if call.modules is not None and call.modules.has_parameters:
                self._roots.update((id(root), root) for root in call.modules.modules()[:1])
        for buffer in copied_buffers(calls) if is_bad else ():
            if not measure.is_finite(buffer.now) and measure.is_finite(buffer.before):
                self._earlier_buffers[buffer.key] = buffer.before

    def forget(self) -> None:
        self._roots.clear()
        self._earlier_buffers.clear()

    def trained(self) -> list[nn.Module]:
        return [root for root in list(self._roots.values()) if any(w.requires_grad for w in root.parameters())]

    def read(self, updated_by_hand: Sequence[Tensor], with_copies: bool = False) -> State:
        roots = self.trained()
        state = State(roots, self._optimizers.in_use(), updated_by_hand, self._earlier_buffers)
        if with_copies:
            state.is_snapshot = True
            state.add(self._of_copies(roots))
            state.add([partial(_scale, self.scaler)] if self.scaler else [])
        return state

    def _of_copies(self, roots: list[nn.Module]) -> list[Finder]:
        """Of deep copies of the model, such as its moving average. A rollback must take them back too."""
        if not copied:
            return []
        own = {id(module) for root in roots for module in root.modules()}
        shapes = {weight.shape for root in roots for weight in root.parameters() if not nn.parameter.is_lazy(weight)}
        return [
            partial(member_of, weakref.ref(module), name)
            for module in list(copied.values())
            if id(module) not in own
            for table in internals.members_of(module)[1:]
            for name, tensor in table.items()
            if tensor is not None and not nn.parameter.is_lazy(tensor) and tensor.shape in shapes
        ]


def _scale(scaler: weakref.ref[Any]) -> Tensor | None:
    owner = scaler()
    return None if owner is None else internals.scale_of(owner)
