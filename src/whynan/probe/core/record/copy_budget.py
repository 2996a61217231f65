"""One allowance for all the copies on a tape. A loop may hand the same large tensor to hundreds of calls."""

from __future__ import annotations

import weakref

# A copy up to this size is always made. The graph itself holds about as much for a call.
FREE_BYTES = 32 << 10
_MOST_BYTES = 64 << 20

_sizes: dict[weakref.ref[object], int] = {}


def bytes_left() -> int:
    return _MOST_BYTES - sum(_sizes.copy().values())


def has_room(size: int) -> bool:
    return size <= FREE_BYTES or size <= bytes_left()


def count(copy: object, size: int) -> None:
    """Until it is freed."""
    if size > FREE_BYTES:
        _sizes[weakref.ref(copy, _sizes.pop)] = size
