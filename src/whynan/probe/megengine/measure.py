"""Losses and norms, read from each device in one transfer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from megengine import functional as F

from ..core.oplist import arrays
from . import internals

_SUM, _SUM_OF_SQUARES = (internals.make_op("Reduce", {"mode": mode, "axis": 0}) for mode in ("SUM", "SUM_SQR"))


def read(losses: Sequence[Any], *groups: Sequence[Any]) -> tuple[float, list[list[float]]]:
    """The sum of the losses, and each other tensor's norm. A norm is finite exactly when its tensor is."""
    sums = [_reduced(_SUM, loss) for loss in losses]
    sums += [_reduced(_SUM_OF_SQUARES, tensor) for group in groups for tensor in group]
    numbers = iter(_fetched(sums))
    loss = sum(next(numbers) for _ in losses)
    return loss, [[_norm(next(numbers), tensor) for tensor in group] for group in groups]


def _reduced(op: Any, tensor: Any) -> Any:
    flat = tensor.detach().reshape(-1)
    return internals.apply(op, flat if flat.dtype == np.float32 else flat.astype("float32"))[0]


def _fetched(sums: list[Any]) -> list[float]:
    by_device: dict[str, list[int]] = {}
    for at, each in enumerate(sums):
        by_device.setdefault(str(each.device), []).append(at)
    numbers: dict[int, float] = {}
    for places in by_device.values():
        numbers.update(zip(places, F.concat([sums[at] for at in places]).numpy().tolist()))
    return [numbers[at] for at in range(len(sums))]


def _norm(sum_of_squares: float, tensor: Any) -> float:
    if math.isfinite(sum_of_squares):
        return math.sqrt(sum_of_squares)
    with np.errstate(all="ignore"):  # the squares of finite numbers can overflow float32
        return arrays.norm([tensor.numpy()])
