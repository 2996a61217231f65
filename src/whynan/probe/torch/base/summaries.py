"""A tensor as the core's `Value`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...core.trace.graph import LARGEST_IN_8_BITS, Value
from ...core.trace.plot_data import MAP_SIZE
from . import compat, internals, measure


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).rpartition(".")[2]


def readable(tensor: Tensor) -> Tensor:
    """Few ops take float8. float16 holds each of its values."""
    is_float8 = dtype_name(tensor.dtype) in LARGEST_IN_8_BITS and internals.storage_of(tensor) is not None
    return tensor.detach().half() if is_float8 else tensor


def summarise(tensor: Tensor) -> Value:
    value = Value(() if tensor.is_nested else tuple(tensor.shape), dtype_name(tensor.dtype))
    value.on_accelerator = not tensor.is_cpu
    numbers = measure.floats_of(readable(tensor))
    if numbers is None:
        if tensor.dtype in (torch.int64, torch.int32, torch.bool) and internals.storage_of(tensor) and tensor.numel():
            value.low, value.high = (float(bound) for bound in (tensor.min(), tensor.max()))
        return value
    numbers = numbers.detach()
    numbers = torch.view_as_real(numbers.resolve_conj()) if numbers.is_complex() else numbers
    value.low, value.high = compat.bounds_of(numbers)
    if not (math.isfinite(value.low) and math.isfinite(value.high)):
        value.nan, value.posinf, value.neginf = (
            int(test(numbers).count_nonzero()) for test in (torch.isnan, torch.isposinf, torch.isneginf)
        )
        value.low = value.high = 0.0
        if value.nan + value.posinf + value.neginf < numbers.numel():
            # Selecting the finite ones would take an index of 8 bytes for each element and dimension.
            value.low = float(numbers.nan_to_num(math.inf, math.inf, math.inf).min())
            value.high = float(numbers.nan_to_num(-math.inf, -math.inf, -math.inf).max())
    return value


def bad_map(tensor: Tensor) -> list[list[bool]]:
    if internals.storage_of(tensor) is None:
        return []
    bad = (~readable(tensor).detach().isfinite()).cpu().reshape(len(tensor) if tensor.dim() else 1, -1)
    for axis, most in enumerate(MAP_SIZE):
        bad = torch.stack([part.any(axis) for part in bad.tensor_split(min(most, bad.shape[axis]), axis)], axis)
    return list(bad.tolist())
