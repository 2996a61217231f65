"""MegEngine's CPU kernel aborts the whole process on a singular matrix, so a replay must never hand it one."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

# The kernel's own limit.
_SMALLEST_PIVOT = 1e-7
# Relative to the largest element. Above it, no difference in rounding takes a pivot down to the limit.
_SAFE_PIVOT = 1e-3


def stand_in_for_kernel(matrices: Any, device: str) -> Any:
    """None if the kernel is safe to run. Else the result of its arithmetic, with NaN for a matrix that it refuses."""
    if not device.startswith("cpu") or matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2]:
        return None
    stack = matrices.reshape(-1, *matrices.shape[-2:])
    with np.errstate(all="ignore"):
        inverses, pivots = gauss_jordan(stack)
        if (pivots > _safe_pivots(stack)).all():
            return None
    inverses[~(pivots >= _SMALLEST_PIVOT)] = np.nan
    return inverses.reshape(matrices.shape)


def has_small_pivot(matrices: Any) -> bool:
    """Whether the kernel refuses any of them."""
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2] or not matrices.size:
        return False
    stack = matrices.reshape(-1, *matrices.shape[-2:])
    with np.errstate(all="ignore"):
        with contextlib.suppress(np.linalg.LinAlgError):
            # Quicker for most: no pivot is smaller than 1 over the inverse's largest row sum.
            if (1 / np.abs(np.linalg.inv(stack)).sum(2).max(1) > _safe_pivots(stack)).all():
                return False
        return not (gauss_jordan(stack)[1] >= _SMALLEST_PIVOT).all()


def _safe_pivots(stack: Any) -> Any:
    return np.maximum(_SAFE_PIVOT * np.abs(stack).max((1, 2)), 100 * _SMALLEST_PIVOT)


def gauss_jordan(stack: Any) -> tuple[Any, Any]:
    """With each matrix's smallest pivot. It rounds in the kernel's order, which decides a nearly singular case."""
    count, size = stack.shape[:2]
    rows = np.concatenate([stack, np.broadcast_to(np.eye(size, dtype=stack.dtype), stack.shape)], axis=2)
    each, smallest = np.arange(count), np.full(count, np.inf)
    for column in range(size):
        best = column + np.abs(rows[:, column:, column]).argmax(1)
        pivot_row = rows[each, best]
        rows[each, best] = rows[:, column]
        pivot = pivot_row[:, column, None]
        smallest = np.minimum(smallest, np.abs(pivot[:, 0]))
        rows += (-rows[:, :, column] / pivot)[:, :, None] * pivot_row[:, None]
        rows[:, column] = pivot_row * (1 / pivot)
    return rows[:, :, size:].copy(), smallest
