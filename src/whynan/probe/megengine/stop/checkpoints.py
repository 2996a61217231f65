"""Tell a checkpoint from anything else that the script saves. A state dict is only arrays, so their sizes must tell."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import numpy as np
from megengine import Tensor
from megengine.module import Module

from ...oplist.stop.models import Model
from ..base import internals

_MOST_ITEMS = 100_000
# A backbone may be saved without its head.
_LEAST_SHARE = 0.5


def arrays_in(saved: Any) -> list[Any]:
    found, unvisited = [], [saved]
    for _ in range(_MOST_ITEMS):
        if not unvisited:
            break
        item = unvisited.pop()
        if isinstance(item, (np.ndarray, Tensor)):
            found += [item] * (np.dtype(item.dtype).kind == "f" and item.ndim > 0)
        elif isinstance(item, Module):
            unvisited += internals.state_of(item).values()
        elif isinstance(item, (dict, list, tuple)) and len(item) < _MOST_ITEMS:
            unvisited += item.values() if isinstance(item, dict) else item
    return found


def shape_of(array: Any) -> tuple[int, ...]:
    return tuple(array.shape) if isinstance(array, np.ndarray) else internals.shape_of(array)


def size_of(array: Any) -> int:
    return math.prod(shape_of(array))


def values_of(array: Any) -> Any:
    return array if isinstance(array, np.ndarray) else array.numpy()


def holds(sizes: Counter[int], model: Model) -> bool:
    wanted = Counter(map(size_of, model.weights.values()))
    return sum((wanted & sizes).elements()) > _LEAST_SHARE * sum(wanted.elements())


def are_corrupted(arrays: list[Any], weights: list[Any], masks: list[Any]) -> bool:
    """`masks` are the weights that had an infinity from the start."""
    sizes, masked = set(map(size_of, weights)), set(map(size_of, masks))
    values = (values_of(each) for each in arrays if size_of(each) in sizes)
    return any(np.isnan(each).any() if each.size in masked else not np.isfinite(each).all() for each in values)
