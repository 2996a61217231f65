"""Tensors that a replayed call makes of Python numbers and arrays. No op computes them, yet they are not old state."""

from __future__ import annotations

import math

from torch import Tensor

from ....core.trace.graph import Given, Op, Role, Value
from ...base import measure
from .storage_map import Ledger

# What `tensor[index] = number` runs, once it has made a tensor of the number.
_ASSIGNMENTS = frozenset({"copy", "fill", "index_put", "masked_fill"})


class Literals:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._numbers: dict[Value, float] = {}

    def note(self, tensor: Tensor, op: Op, is_in_model: bool) -> None:
        if measure.is_finite(tensor) or tensor.is_complex():
            return
        # -inf is a mask, and so is a lone +inf.
        if is_in_model and (measure.has_nan(tensor) or (tensor.dim() and bool((tensor == math.inf).any()))):
            self._ledger.register(tensor, Given(Role.UNTRACED, site=op.site, is_raw=True))
        if not tensor.dim():
            self._numbers[self._ledger.value_of(tensor)] = float(tensor)

    def unwrap(self, op: Op) -> None:
        """An assignment is handed the number itself, as the script wrote it."""
        if op.name in _ASSIGNMENTS:
            op.scalars += [self._numbers[value] for value in op.inputs if value in self._numbers]
            op.inputs = [value for value in op.inputs if value not in self._numbers]
