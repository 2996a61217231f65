"""A short form of the commonest call outside the graph. Few are ever read, so a `Call` is built only on demand."""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from ..core.sites import Position, Where
from . import ambient, internals
from .arguments import ATOMS
from .burden import MOST_UNSHARED_BYTES
from .calls import Call, Held

# A named tuple's own constructor is written in Python.
_make_tuple = tuple.__new__


class Jot(NamedTuple):
    """Flat, since each container that outlives a few calls brings Python's next full collection nearer."""

    order: int
    user: Position
    inner: Position
    func: Any
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Tensor
    # Of the tensors among the arguments, and then of the result.
    versions: tuple[int, ...]
    grad_enabled: bool
    autocast: ambient.Autocast
    size: int
    memories: dict[int, int]

    def expand(self) -> Call:
        call = Call(self.func, self.name, self.order, Where(self.user, self.inner), self.grad_enabled)
        parts = tuple(Held(part) if type(part) is Tensor else part for part in self.args)
        call.template, call.autocast, call.in_graph = (parts, self.kwargs), self.autocast, False
        call.held, call.results = [part for part in parts if type(part) is Held], {0: Held(self.result)}
        call.size, call.memories = self.size, self.memories
        if not (call.held or self.result.is_cpu):
            call.default_device = self.result.device
        for held, version in zip((*call.held, call.results[0]), self.versions):
            held.version = version
        return call


def jot_down(
    next_order: Callable[[], int], func: Any, name: str, args: Any, kwargs: Any, result: Tensor, frame: FrameType
) -> Jot | None:
    """None unless the arguments are constants and plain tensors, and none needs a gradient."""
    if kwargs and not ATOMS.issuperset(map(type, kwargs.values())):
        return None
    versions: tuple[int, ...] = ()
    size, memories = 0, {}
    for part in (*args, result):
        kind = type(part)
        if kind is Tensor:
            if part.requires_grad:
                return None
            key, count = internals.memory_of(part)
            if count > MOST_UNSHARED_BYTES:
                memories[key] = count
            else:
                size += count
            if not part.is_cpu:
                ambient.meet(part.device)
            versions += (internals.version_of(part),)
        elif kind not in ATOMS and not (kind is tuple and ATOMS.issuperset(map(type, part))):
            return None
    (user, inner), grad_enabled = internals.LOCATOR.locate(frame), torch.is_grad_enabled()
    return _make_tuple(
        Jot,
        (
            next_order(),
            user,
            inner,
            func,
            name,
            args,
            kwargs,
            result,
            versions,
            grad_enabled,
            ambient.autocast_now(),
            size,
            memories,
        ),
    )
