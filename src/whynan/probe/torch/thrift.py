"""Keep a replay's memory small. It comes on top of the live run's, in a job that is sized to fill the machine."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..core.lab import NotRun
from . import measure
from .calls import size_in_bytes

_LARGE_WEIGHT_BYTES = 1 << 18
_BYTES_BETWEEN_TRIMS = 1 << 27


def no_saved_activations() -> contextlib.AbstractContextManager[Any]:
    """Unlike `no_grad`, it leaves the model on the code paths and kernels of training."""

    def unpack(shape: torch.Size) -> Tensor:
        raise NotRun("the forward pass takes derivatives itself")

    return torch.autograd.graph.saved_tensors_hooks(Tensor.size, unpack)


def drop_finite_gradients(leaves: Iterable[Tensor], undo: contextlib.ExitStack) -> None:
    """Each is checked as it arrives, so they are never all in memory."""

    def check(leaf: Tensor) -> None:
        if leaf.grad is not None and measure.is_finite(leaf.grad):
            leaf.grad = None

    if hasattr(Tensor, "register_post_accumulate_grad_hook"):
        for leaf in leaves:
            if leaf.is_leaf and leaf.requires_grad and size_in_bytes(leaf) >= _LARGE_WEIGHT_BYTES:
                undo.callback(leaf.register_post_accumulate_grad_hook(check).remove)


class Heap:
    """glibc keeps what is freed, and its holes seldom fit a replay's tensors. So they are handed back now and then."""

    def __init__(self) -> None:
        self._bytes = 0

    def note(self, made: Iterable[Tensor]) -> None:
        self._bytes += sum(size_in_bytes(tensor) for tensor in made if tensor.is_cpu)
        if self._bytes >= _BYTES_BETWEEN_TRIMS and sys.platform == "linux":
            self._bytes = 0
            with contextlib.suppress(AttributeError):  # musl has no such function
                ctypes.CDLL(None).malloc_trim(0)
