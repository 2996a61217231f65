"""The latest sound steps and their updates, so that training can be run again from a snapshot."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any, Callable

from torch.optim import Optimizer

from ...core.data.sources import Delivery
from ..base import active_remedies
from . import call_memory
from .calls import Call, size_in_bytes
from .program import Program

_MOST_STEPS, _MOST_CALLS = 256, 8192
# The batches stay on their device. A larger step keeps only the indices of its records.
_MOST_BYTES, _LARGEST_STEP = 16 << 20, 1 << 20
_BYTES_OF_RANDOM_STATE = 24 << 10


class Logged:
    """A backward pass, and what the script did with its gradients.

    One that was too large to keep has only its delivery. One that added nothing to the gradients has neither.
    """

    __slots__ = ("clip", "delivery", "is_fresh", "objective", "program", "size", "step", "updates")

    def __init__(self, step: int, program: Program | None, objective: Hashable, is_fresh: bool, size: int = 0) -> None:
        self.step, self.program, self.objective, self.is_fresh, self.size = step, program, objective, is_fresh, size
        self.delivery: Delivery | None = None
        self.clip: Callable[[list[Any]], Any] | None = None
        self.updates: list[tuple[weakref.ref[Optimizer], list[Any]]] = []


class StepLog:
    def __init__(self) -> None:
        self.steps: deque[Logged] = deque()
        self.clips = False
        self._bytes = self._calls = 0

    def add(self, step: int, program: Program | None, objective: Hashable, were_fresh: bool) -> bool:
        """Whether it has taken over the calls, which are then forgotten when the step leaves."""
        size = sum(map(_size_of, program.calls)) if program and len(program.calls) * 8 < _MOST_CALLS else 0
        delivery = None
        if program is not None and not 0 < size <= _LARGEST_STEP:
            delivery, program, size = next(iter(program.deliveries()), None), None, 0
            if delivery is None or delivery.source.is_stream:
                self.clear()
                return False
        is_fresh = were_fresh or not self.steps or bool(self.steps[-1].updates)
        self.steps.append(Logged(step, program, objective, is_fresh, size))
        self.steps[-1].delivery = delivery
        self._bytes, self._calls = self._bytes + size, self._calls + (len(program.calls) if program else 0)
        for call in program.calls if program else ():
            if call.modules is not None:
                call.weaken_model()
                call.modules.parameters = []
        while len(self.steps) > _MOST_STEPS or self._bytes > _MOST_BYTES or self._calls > _MOST_CALLS:
            self._drop()
        return program is not None

    def _drop(self) -> None:
        oldest = self.steps.popleft()
        self._bytes -= oldest.size
        for call in oldest.program.calls if oldest.program else ():
            call.forget()
            self._calls -= 1

    def clear(self) -> None:
        while self.steps:
            self._drop()

    def clipped(self, clip: Callable[[list[Any]], Any]) -> None:
        self.clips = True
        if self.steps:
            self.steps[-1].clip = clip

    def updated(self, optimizer: Optimizer) -> None:
        if self.steps:
            self.steps[-1].updates.append((weakref.ref(optimizer), active_remedies.rates_of(optimizer)))


def _size_of(call: Call) -> int:
    if not call.opaque:
        return 64 + sum(
            size_in_bytes(held.tensor) for held in call.held if held.untraced or not held.tensor.requires_grad
        )
    if call.may_hold_strangers:
        call_memory.weigh(call)
        return _BYTES_OF_RANDOM_STATE + call.size + sum(call.memories.values())
    tensors = [held.tensor for held in call.held]
    if call.modules is not None:
        tensors += [held.tensor for held in call.modules.attributes] + [copy for _, _, copy in call.modules.buffers]
    return _BYTES_OF_RANDOM_STATE + sum(map(size_in_bytes, tensors))
