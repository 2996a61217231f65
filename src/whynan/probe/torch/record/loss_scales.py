"""Find a loss scale by what it does, whoever's scaler applies it: the loss times a large constant."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base import measure
from .calls import Call, Held, Link, site_key

_PRODUCTS = frozenset({"mul", "__mul__", "__rmul__", "mul_", "__imul__", "multiply"})
_PASS_ON = frozenset({"to", "type", "type_as", "float", "half", "register_hook"})
# A smaller factor is a weight of the loss, or the size of the batch.
_LEAST_IN_FLOAT16, _LEAST_OTHERWISE = 128, 4096


class Scaling(NamedTuple):
    factor: float | Tensor
    loss: Link
    # The loss's value. None if the script has scaled it in place.
    value: Tensor | None


class LossScales:
    def __init__(self) -> None:
        # Once a place has scaled the loss it always does, however low its scale falls.
        self._is_scaling: dict[Any, bool] = {}

    def behind(self, call: Call | None, calls: Sequence[Call], leaves: Sequence[Tensor]) -> Scaling | None:
        """`call` made the root of a backward pass."""
        while call is not None and call.name in _PASS_ON and call.links:
            call = call.links[0].call
        if call is None or call.name not in _PRODUCTS or len(call.links) != 1 or len(call.template[0]) != 2:
            return None
        (link,), place = call.links, site_key(call)
        other = next(operand for operand in call.template[0] if operand is not link)
        factor = other.tensor if type(other) is Held else other
        is_constant = type(factor) in (int, float) or (type(factor) is Tensor and factor.numel() == 1)
        if not is_constant or getattr(factor, "requires_grad", False) or link.call is None or link.call.scalar is None:
            return None
        # Reading a tensor waits for its device, so its place is judged once.
        if place not in self._is_scaling or (not self._is_scaling[place] and type(factor) is not Tensor):
            self._is_scaling[place] = _is_a_scale(float(factor), calls, leaves)
        if not self._is_scaling[place]:
            return None
        return Scaling(factor, link, None if call.writes else link.call.scalar)


def _is_a_scale(factor: float, calls: Sequence[Call], leaves: Sequence[Tensor]) -> bool:
    if not _LEAST_IN_FLOAT16 <= factor < math.inf:
        return False
    dtypes = {*(leaf.dtype for leaf in leaves), *(dtype for call in calls for _, dtype in call.autocast)}
    return torch.float16 in dtypes or (factor >= _LEAST_OTHERWISE and math.frexp(factor)[0] == 0.5)


def inherits_an_overflow(calls: Sequence[Call]) -> bool:
    """A gradient penalty puts the gradients of a scaled loss into the loss, and their routine overflow with them."""
    first = next((at for at, call in enumerate(calls) if call.name == "grad"), None)
    earlier = (call.scalar for call in calls[:first] if call.name not in _PRODUCTS | _PASS_ON)
    return first is not None and all(measure.is_finite(scalar) for scalar in earlier if scalar is not None)
