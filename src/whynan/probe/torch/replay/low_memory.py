"""Keep a replay's memory small. It comes on top of the live run's, in a job that is sized to fill the machine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, Callable

import torch
from torch import Tensor

from ...core.base.errors import NotRun
from ..base import internals, measure
from ..record.calls import size_in_bytes

_LARGE_WEIGHT_BYTES = 1 << 20


def is_large(weight: Tensor) -> bool:
    return internals.storage_of(weight) is not None and size_in_bytes(weight) >= _LARGE_WEIGHT_BYTES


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
            if leaf.is_leaf and leaf.requires_grad and is_large(leaf):
                undo.callback(leaf.register_post_accumulate_grad_hook(check).remove)


class PassingCopies:
    """Wide copies of weights that live for one op. A backward pass that needs one makes it again."""

    def __init__(self, dtype: torch.dtype, placed: Callable[[Tensor], Tensor]) -> None:
        self._dtype, self._placed = dtype, placed
        self._originals: dict[Any, tuple[Tensor, int]] = {}

    def collector_for(self, weight: Tensor) -> Tensor:
        """A leaf that takes the wide gradient and no memory. Adding -0.0 changes no number, not even a zero's sign."""
        zero = self._placed(weight.detach().new_full((), -0.0))
        return zero.to(self._dtype).expand(weight.shape).requires_grad_()

    def copy(self, weight: Tensor, collector: Tensor | None) -> Tensor:
        wide = self._placed(weight.detach()).to(self._dtype)
        if collector is not None:
            wide.add_(collector)
        self._originals[internals.storage_of(wide)] = weight, internals.version_of(wide)
        return wide

    def unsaved(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, tensor: Tensor) -> Any:
        with internals.no_function_modes():
            weight, version = self._originals.get(internals.storage_of(tensor), (None, 0))
            if weight is None or version != internals.version_of(tensor) or tensor.dtype is not self._dtype:
                return tensor.detach()
            return weight, tensor.shape, tensor.stride(), tensor.storage_offset()

    def _unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        with internals.no_function_modes():
            wide: Tensor = self._placed(packed[0].detach()).to(self._dtype).as_strided(*packed[1:])
        return wide
