"""Spare a large model on the CPU the read of its weights, while arithmetic shows that Adam cannot have spoiled them.

There the read goes at the memory's bandwidth. On an accelerator it also tests the device, so it is never spared.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import internals, parallel_internals
from .custody import Custody

_FEWEST_WEIGHTS = 1 << 20
# A write through `.data` to a weight or to the optimizer's state leaves no trace.
_MOST_UPDATES_UNREAD = 15
# How far the weights may be from their last known norm, as a share of it. The history of norms rests on that.
_MOST_DRIFT = 0.05
# Between these, no square overflows float32, and none that underflows matters beside `eps`.
_SMALLEST_EPS, _LARGEST_GRADIENT = 1e-16, 1e15
_DTYPES = torch.float32, torch.float64


def may_earn_leeway(optimizer: Optimizer, weights: list[Tensor]) -> bool:
    """A subclass may follow any rule."""
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return is_adam and all(weight.is_cpu for weight in weights) and sum(map(Tensor.numel, weights)) >= _FEWEST_WEIGHTS


class Leeway:
    """Begins after an update of all the weights that left them finite, which vouches for the optimizer's state too."""

    def __init__(self, optimizer: Optimizer, weight_norm: float) -> None:
        self._norm = weight_norm
        self._drift, self._updates = 0.0, 0
        self._marks = _marks_of(optimizer)
        self.covers_update = False

    def before_update(self, optimizer: Optimizer, custody: Custody) -> None:
        self._updates += 1
        self.covers_update = (
            self._updates <= _MOST_UPDATES_UNREAD
            and bool(custody.versions)
            and not (internals.has_step_hooks(optimizer) or parallel_internals.is_in_job())
            and self._marks == _marks_of(optimizer)
        )
        if self.covers_update:
            self._drift += math.hypot(*(self._longest_move(group, custody) for group in optimizer.param_groups))
            self.covers_update = self._drift <= _MOST_DRIFT * self._norm

    def after_update(self, optimizer: Optimizer) -> None:
        self._marks = _marks_of(optimizer)

    def _longest_move(self, group: dict[str, Any], custody: Custody) -> float:
        weights = [weight for weight in group["params"] if weight.requires_grad]
        rate, decay, eps, (first, second) = group["lr"], group["weight_decay"], group["eps"], group["betas"]
        settings = rate, decay, eps, first, second
        is_plain = (
            all(isinstance(setting, (int, float)) and 0 <= setting < math.inf for setting in settings)
            and first**2 < second < 1
            and eps >= _SMALLEST_EPS
            and custody.norm + decay * self._norm < _LARGEST_GRADIENT
            and not (group.get("capturable") or group.get("differentiable"))
            and all(weight.is_cpu and weight.dtype in _DTYPES and custody.holds(weight.grad) for weight in weights)
        )
        if not is_plain:
            return math.inf
        size = sum(map(Tensor.numel, weights))
        return float(rate * (longest_step(first, second) * math.sqrt(size) + decay * self._norm * (1 + _MOST_DRIFT)))


def longest_step(first: float, second: float) -> float:
    """How many times its rate Adam can move one weight, whatever the gradients: Cauchy-Schwarz on its two averages."""
    return (1 - first) / math.sqrt((1 - second) * (1 - first**2 / second))


def _marks_of(optimizer: Optimizer) -> list[Any]:
    """They change when a weight or a slot is replaced, or is written in place."""
    parts = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
    parts += [slot for state in optimizer.state.values() if isinstance(state, dict) for slot in state.values()]
    return [*map(id, parts), *(internals.version_of(part) for part in parts if isinstance(part, Tensor))]
