"""Losses and norms, read from each device in one transfer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from megengine import functional as F

from ...oplist.base import arrays
from ..base import internals

_SUM, _SUM_OF_SQUARES = (internals.make_op("Reduce", {"mode": mode, "axis": 0}) for mode in ("SUM", "SUM_SQR"))


def total(losses: Sequence[Any]) -> float:
    return sum(float(_reduced(_SUM, loss.detach()).numpy()[0]) for loss in losses)


class Norms:
    """The device starts on them at once, and the host waits only in `read`."""

    def __init__(self, *groups: Sequence[Any]) -> None:
        self._groups = [[tensor.detach() for tensor in group] for group in groups]
        by_device: dict[str, dict[int, Any]] = {}
        for tensor in itertools.chain(*self._groups):
            by_device.setdefault(str(tensor.device), {})[id(tensor)] = _reduced(_SUM_OF_SQUARES, tensor)
        self._batches = [(list(sums), F.concat(list(sums.values()))) for sums in by_device.values()]

    def read(self) -> list[list[float]]:
        """A norm is finite exactly when its tensor is."""
        sums = {key: each for keys, batch in self._batches for key, each in zip(keys, batch.numpy().tolist())}
        return [[_norm(sums[id(tensor)], tensor) for tensor in group] for group in self._groups]


def _reduced(op: Any, tensor: Any) -> Any:
    flat = tensor.reshape(-1)
    return internals.apply(op, flat if flat.dtype == np.float32 else flat.astype("float32"))[0]


def _norm(sum_of_squares: float, tensor: Any) -> float:
    if sum_of_squares != math.inf:
        return math.sqrt(sum_of_squares)
    with np.errstate(all="ignore"):  # the squares of finite numbers can overflow float32
        return arrays.norm([tensor.numpy()])
