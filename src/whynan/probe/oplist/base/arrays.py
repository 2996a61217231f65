"""Questions about a cell's data."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...core.trace.graph import LARGEST, Value

ROUNDING = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
TINY = {"float16": 2.0**-14, "bfloat16": 2.0**-126, "float32": 2.0**-126, "float64": 2.0**-1022}
OPAQUE = "opaque"


def dtype_of(data: Any) -> str:
    return str(data.dtype.name) if isinstance(data, np.ndarray) else OPAQUE


def is_float(data: Any) -> bool:
    return dtype_of(data) in LARGEST


def numbers_of(data: Any) -> Any:
    """Real numbers that NumPy can compute with, or None."""
    dtype = dtype_of(data)
    if dtype.startswith("complex"):
        return np.abs(data)
    if dtype in LARGEST:
        return data if dtype in ("float32", "float64") else data.astype(np.float32)
    return None


def is_finite(data: Any) -> bool:
    numbers = numbers_of(data)
    return numbers is None or bool(np.isfinite(numbers).all())


def largest(numbers: Any) -> float:
    """Among the finite elements."""
    return float(np.abs(numbers[np.isfinite(numbers)]).max(initial=0))


def norm(arrays: Iterable[Any]) -> float:
    norms = (np.linalg.norm(n.astype(np.float64).ravel()) for n in map(numbers_of, arrays) if n is not None)
    return math.hypot(*map(float, norms))


def summarise(data: Any) -> Value:
    value = Value(data.shape if isinstance(data, np.ndarray) else (), dtype_of(data))
    numbers = data if value.dtype.startswith(("int", "uint", "bool")) else numbers_of(data)
    if numbers is None or not numbers.size:
        return value
    value.low, value.high = float(numbers.min()), float(numbers.max())
    if not (math.isfinite(value.low) and math.isfinite(value.high)):
        value.nan, value.posinf, value.neginf = (
            int(is_(numbers).sum()) for is_ in (np.isnan, np.isposinf, np.isneginf)
        )
        finite = numbers[np.isfinite(numbers)]
        value.low, value.high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    return value


def rounded_to_bfloat16(data: Any) -> Any:
    """As float32, so that no bfloat16 kernel is needed."""
    wide = data.astype(np.float32)
    bits = wide.reshape(-1).view(np.uint32)
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).astype(np.uint32)
    return np.where(np.isfinite(wide), rounded.view(np.float32).reshape(wide.shape), wide)
