"""Test a lower learning rate: train again from the first weights, on the bad step's batch."""

from __future__ import annotations

import math
from typing import Callable, List

from ..base.errors import NotRun
from .results import Outcome

_FEWEST_UPDATES, _MOST_UPDATES = 20, 200

# Takes a divisor of the rate and a count of updates, and returns the losses up to the first that is not finite.
Train = Callable[[float, int], List[float]]


class Retraining:
    def __init__(self, train: Train, updates_so_far: int) -> None:
        self._train = train
        self._updates = min(max(2 * updates_so_far, _FEWEST_UPDATES), _MOST_UPDATES)
        self._blows_up: bool | None = None

    def attempt(self, divisor: float) -> Outcome:
        if self._blows_up is None:
            control = self._train(1, self._updates)
            self._blows_up = not max(map(abs, control)) < 100 * abs(control[0]) or not math.isfinite(control[-1])
        if not self._blows_up:
            raise NotRun("the current rate does not blow up on this one batch either")
        losses = self._train(divisor, self._updates)
        detail = f"loss {losses[0]:.4g} -> {losses[-1]:.4g} in {self._updates} updates on this batch"
        return Outcome(math.isfinite(losses[-1]) and losses[-1] < losses[0], detail, losses[-1])
