"""Read scalars and norms with one synchronisation for each device."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import internals

_WIDE = (torch.float32, torch.float64)


def read(scalars: Sequence[Tensor], tensors: Sequence[Tensor]) -> tuple[list[float], list[float]]:
    """A norm is finite exactly when its tensor is."""
    autocast = internals.autocast_now()
    internals.set_autocast(autocast, is_allowed=False)
    try:
        with torch.no_grad():
            reals = [_reals(tensor) for tensor in tensors]
            numbers = _fetch([*(scalar.reshape(()) for scalar in scalars), *map(_square_sum, reals)])
            squares = zip(numbers[len(scalars) :], reals)
            return numbers[: len(scalars)], [math.sqrt(s) if math.isfinite(s) else _careful_norm(t) for s, t in squares]
    finally:
        internals.set_autocast(autocast)


def are_finite(tensors: Sequence[Tensor]) -> bool:
    return all(which_are_finite(tensors))


def which_are_finite(tensors: Sequence[Tensor]) -> list[bool]:
    return list(map(math.isfinite, read([], tensors)[1]))


def _reals(tensor: Tensor) -> Tensor:
    values = internals.dense_part(tensor)
    return values.abs() if values.is_complex() else values if values.dtype in _WIDE else values.float()


def _square_sum(values: Tensor) -> Tensor:
    flat = values.reshape(-1)
    return flat.dot(flat)  # on the CPU, many times faster than `norm`


def _fetch(scalars: list[Tensor]) -> list[float]:
    groups: dict[torch.device, list[int]] = {}
    for index, scalar in enumerate(scalars):
        groups.setdefault(scalar.device, []).append(index)
    numbers: dict[int, float] = {}
    for indices in groups.values():
        members = [scalars[index] for index in indices]
        is_mixed = len({member.dtype for member in members}) > 1
        numbers.update(zip(indices, torch.stack([m.double() for m in members] if is_mixed else members).tolist()))
    return [numbers[index] for index in range(len(scalars))]


def _careful_norm(values: Tensor) -> float:
    """The squares of finite values can overflow."""
    largest = float(values.abs().max())
    return min(largest * float((values / largest).norm()), 1e300) if math.isfinite(largest) else largest
