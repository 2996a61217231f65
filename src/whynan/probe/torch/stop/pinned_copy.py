"""Copy a snapshot off an accelerator into pinned memory, without making Python wait."""

from __future__ import annotations

import os
import platform
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# On Windows and under WSL little memory can be pinned, and the job may need all of it.
_MAY_PIN = sys.platform == "linux" and "microsoft" not in platform.release().lower()
# What a slow link to the host carries.
_BYTES_A_SECOND = 10e9
_alive: weakref.WeakSet[PinnedCopy] = weakref.WeakSet()
_held_over_fork: list[list[PinnedCopy]] = []


def is_possible(tensor: Tensor) -> bool:
    backend = getattr(torch, tensor.device.type, None)
    has_events = not tensor.is_cpu and hasattr(backend, "Event") and hasattr(backend, "current_stream")
    return _MAY_PIN and has_events and tensor.layout is torch.strided


def memory_for(size: int) -> int:
    """PyTorch pins blocks whose size is a power of two."""
    return 1 << max(size - 1, 0).bit_length()


class PinnedCopy:
    """On the script's own stream. The update comes next and overwrites the sources, so it would wait for any other."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        sources = {id(each): each for each in tensors}
        self.copies = {key: each.to("cpu", non_blocking=True) for key, each in sources.items()}
        self.device_seconds = sum(each.numel() * each.element_size() for each in sources.values()) / _BYTES_A_SECOND
        self._events = list(map(_record_event, {each.device for each in sources.values()}))
        _alive.add(self)

    def wait(self) -> None:
        """The copies hold nothing until then."""
        while self._events:
            self._events.pop().synchronize()


def _record_event(device: torch.device) -> Any:
    backend = getattr(torch, device.type)
    event = backend.Event()
    event.record(backend.current_stream(device))
    return event


# Freeing pinned memory records an event, which a forked child cannot do. So the child keeps them for good.
if _MAY_PIN:
    os.register_at_fork(before=lambda: _held_over_fork.append(list(_alive)), after_in_parent=_held_over_fork.pop)
