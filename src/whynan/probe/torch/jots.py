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
from .calls import Call, Held, size_in_bytes

# A tensor that several jots hold is counted for each, so large ones would crowd out the rest of the ring.
_MOST_BYTES = 32 << 10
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

    def reads_more_than(self, byte_limit: int) -> bool:
        """It may be a view of a whole data set, and a replay copies a call's inputs."""
        return any(size_in_bytes(part) > byte_limit for part in self.args if type(part) is Tensor)

    def expand(self) -> Call:
        call = Call(self.func, self.name, self.order, Where(self.user, self.inner), self.grad_enabled)
        parts = tuple(Held(part) if type(part) is Tensor else part for part in self.args)
        call.template, call.autocast, call.in_graph = (parts, self.kwargs), self.autocast, False
        call.held, call.results = [part for part in parts if type(part) is Held], {0: Held(self.result)}
        for held, version in zip((*call.held, call.results[0]), self.versions):
            held.version = version
        return call


def jot_down(
    next_order: Callable[[], int], func: Any, name: str, args: Any, kwargs: Any, result: Tensor, frame: FrameType
) -> Jot | None:
    """None unless the arguments are constants and small plain tensors, and none needs a gradient."""
    if kwargs and not ATOMS.issuperset(map(type, kwargs.values())):
        return None
    versions: tuple[int, ...] = ()
    size, base = 0, internals.base_of(result)
    for part in (*args, result):
        kind = type(part)
        if kind is Tensor:
            if part is not base:  # the view would keep it alive anyway
                size += part.numel() * part.element_size()
            if part.requires_grad or size > _MOST_BYTES:
                return None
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
        ),
    )
