"""Compute an accelerator's op on the CPU, where one op of a real model can outlast the whole time budget."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..base import internals
from . import intercept

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot")
_CONVOLUTIONS = ("convolution", "convolution_backward")
_WIDENED = frozenset(f"aten.{name}.default" for name in (*PRODUCTS, *_CONVOLUTIONS))
_SIXTEEN_BIT = (torch.float16, torch.bfloat16)
# Roughly what one core takes to fetch a number and compute with it, and for a multiplication in a product.
_SECONDS_A_NUMBER, _SECONDS_A_MULTIPLICATION = 5e-9, 5e-11


def seconds_for(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    name, tensors = intercept.name_of(func), intercept.tensors_of((args, kwargs))
    multiplications = 0
    if name in PRODUCTS and tensors[-1].dim() > 1:
        multiplications = tensors[-2].numel() * tensors[-1].shape[-1]
    elif name in _CONVOLUTIONS:
        named = internals.named_arguments(func, args, kwargs)
        places = named["input"].numel() // max(named["input"].shape[1], 1)
        multiplications = places * named["weight"].numel() // (1 if named["transposed"] else math.prod(named["stride"]))
    return sum(map(Tensor.numel, tensors)) * _SECONDS_A_NUMBER + multiplications * _SECONDS_A_MULTIPLICATION


def compute(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """16-bit products sum in float32 anyway. A CPU without float16 units is some 90 times faster when given that."""
    dtypes = {tensor.dtype for tensor in intercept.tensors_of((args, kwargs))}
    is_product = str(func) in _WIDENED
    if not is_product or len(dtypes) != 1 or (dtype := dtypes.pop()) not in _SIXTEEN_BIT:
        return call_or_refuse(func, args, kwargs)
    args, kwargs = _cast((args, kwargs), torch.float32)
    return _cast(func(*args, **kwargs), dtype)


def call_or_refuse(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An op refuses another device or dtype with any kind of error. Callers expect a RuntimeError."""
    try:
        return func(*args, **kwargs)
    except RuntimeError:
        raise
    except Exception as error:
        raise RuntimeError(f"{type(error).__name__}: {error}") from None


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return internals.tree_map(lambda value: value.to(dtype) if isinstance(value, Tensor) else value, tree)
