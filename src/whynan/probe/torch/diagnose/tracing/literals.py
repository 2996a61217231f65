"""Tensors that a replayed call makes of Python numbers and arrays. No op computes them, yet they are not old state."""

from __future__ import annotations

import math

from torch import Tensor

from ....core.trace.graph import Input, Op, Role, Value
from ...base import measure
from .storage_map import StorageMap

# What `tensor[index] = number` runs, once it has made a tensor of the number.
_ASSIGNMENTS = frozenset({"copy", "fill", "index_put", "masked_fill"})


class Literals:
    def __init__(self, storage_map: StorageMap) -> None:
        self._storage_map = storage_map
        self._numbers: dict[Value, float] = {}

    def note(self, tensor: Tensor, op: Op, is_in_model: bool) -> None:
        if measure.is_finite(tensor) or tensor.is_complex():
            return
        # -inf is a mask, and so is a lone +inf.
        if is_in_model and (measure.has_nan(tensor) or (tensor.dim() and bool((tensor == math.inf).any()))):
            self._storage_map.register(tensor, Input(Role.UNTRACED, site=op.site, is_raw=True))
        if not tensor.dim():
            self._numbers[self._storage_map.value_of(tensor)] = float(tensor)

    def unwrap(self, op: Op) -> None:
        """An assignment is handed the number itself, as the script wrote it."""
        if op.name in _ASSIGNMENTS:
            op.scalars += [self._numbers[value] for value in op.inputs if value in self._numbers]
            op.inputs = [value for value in op.inputs if value not in self._numbers]
