"""Norms straight from the MKL inside PyTorch. PyTorch's own norm uses one thread, and is slower even on that."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import compat, internals

# PyTorch shares out its own loops from this size on, and MKL sooner. Threads that only the probe
# had used could hang a forked process.
_SHARED_OUT_FROM = 1 << 15
_TOO_MANY_TO_COUNT = 1 << 31


def _find_dot() -> Any:
    """Elsewhere the name may lead to another library's function, which returns a double."""
    has_mkl = sys.platform == "linux" and torch.backends.mkl.is_available()
    # The interpreter's lock stays held, so no other thread can free what is being read.
    dot = getattr(ctypes.PyDLL(internals.NATIVE_LIBRARY), "sdot_", None) if has_mkl else None
    if dot is not None:
        dot.restype = ctypes.c_float
    return dot


@functools.lru_cache(maxsize=1024)
def _by_reference(count: int) -> Any:
    """On x86 the low half comes first, so it serves builds that count in 32 bits and in 64."""
    return ctypes.byref(ctypes.c_int64(count))


_dot, _STRIDE = _find_dot(), _by_reference(1)


def norms_of(tensors: Sequence[Tensor]) -> list[float]:
    """They must be plain tensors with memory on the host. Those that MKL cannot take go to PyTorch."""
    least = _TOO_MANY_TO_COUNT if _dot is None else _SHARED_OUT_FROM if torch.get_num_threads() > 1 else 1
    norms: list[float] = []
    others: dict[int, Tensor] = {}
    for tensor in tensors:
        size = tensor.numel()
        if least <= size < _TOO_MANY_TO_COUNT and tensor.dtype is torch.float32 and tensor.is_contiguous():
            values = ctypes.c_void_p(tensor.data_ptr())
            norms.append(math.sqrt(_dot(_by_reference(size), values, _STRIDE, values, _STRIDE)))
        else:
            others[len(norms)] = tensor
            norms.append(0.0)
    if others:
        with compat.no_autograd():
            for place, norm in zip(others, compat.norms_of(list(others.values()), None)):
                norms[place] = norm.item()
    return norms
