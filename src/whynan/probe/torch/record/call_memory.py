"""What a call outside the graph keeps alive, and how it lets go of the large parts."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from torch import Tensor

from ..base import internals
from ..base.arguments import strangers_in
from .calls import Call, Held

# Memory up to this size is counted for each call that holds it, which is quicker than to count it once.
_MOST_UNSHARED_BYTES = 32 << 10
_BYTES_A_MODULE, _BYTES_OF_RANDOM_STATE, _BYTES_AN_ITEM = 256, 8 << 10, 64
# For an object that does not tell, such as a decoded picture.
_BYTES_GUESSED = 2 << 20
# A stack of many rows would take a kernel launch for each.
_MOST_COPIES = 4


def weigh(call: Call) -> None:
    sizes = dict(map(internals.memory_of, _tensors_of(call)))
    if call.may_hold_strangers:
        sizes.update(map(_memory_of_stranger, strangers_in(call.template)))
    size = _BYTES_OF_RANDOM_STATE * call.opaque + (0 if call.modules is None else _BYTES_A_MODULE * len(call.modules))
    shared = {}
    for key, count in sizes.items():
        if count > _MOST_UNSHARED_BYTES:
            shared[key] = count
        else:
            size += count
    call.size, call.memories = size, shared


def lighten(call: Call, byte_limit: int) -> None:
    """Let go of each memory above the limit. The call still tells what made what, and a replay can make it again."""
    copies_left = 0 if call.writes else _MOST_COPIES  # or loading a checkpoint would copy it
    for held in call.held:
        if copies_left and _exceeds(held.tensor, byte_limit) and not held.is_stale:
            copies_left -= bool(held.copy_if_within(byte_limit // 4))  # a slice of a data set has no maker to ask
    for held in _held_by(call):
        if _exceeds(held.tensor, byte_limit):
            held.let_go()
    if call.modules is not None:
        call.modules.buffers = [entry for entry in call.modules.buffers if not _exceeds(entry[2], byte_limit)]
    if any(_memory_of_stranger(each)[1] > byte_limit for each in strangers_in(call.template)):
        call.template = (Held.gone(),), {}
    weigh(call)


def _exceeds(tensor: Tensor, byte_limit: int) -> bool:
    return internals.memory_of(tensor)[1] > byte_limit


def _held_by(call: Call) -> tuple[Held, ...]:
    return (*call.held, *call.results.values(), *(() if call.modules is None else call.modules.attributes))


def _tensors_of(call: Call) -> Iterator[Tensor]:
    for held in _held_by(call):
        yield held.tensor
    for _, _, buffer in () if call.modules is None else call.modules.buffers:
        yield buffer


def _memory_of_stranger(value: object) -> tuple[int, int]:
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic)):
        owner = value.base if isinstance(value.base, numpy.ndarray) else value
        return id(owner), owner.nbytes
    if isinstance(value, (list, tuple, dict, set, frozenset)):
        return id(value), _BYTES_AN_ITEM * len(value)
    return id(value), len(value) if isinstance(value, (bytes, bytearray)) else _BYTES_GUESSED
