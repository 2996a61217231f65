"""Finite norms that are absurd, or spike. A flipped bit or a wrong kernel often shows first that way."""

from __future__ import annotations

import math
from collections import deque

_SPIKE = 1e4
# With no earlier step to go by, a gradient is measured against its loss.
_ABSURD_FOR_ITS_LOSS = 1e6
_FREE_EXAMINATIONS = 4
_STEPS_PER_FURTHER_EXAMINATION = 500
_WEIGHT_SPIKE = 100
# Momentum and bias correction move a weight by some multiple of what the rate alone would.
_OPTIMIZER_SLACK = 1000


class Spikes:
    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=20)
        self._examinations = 0

    def gradient_spikes(self, step: int, norm: float, loss: float | None) -> bool:
        """Whether this step deserves a quiet replay. Those are rate-limited."""
        recent = self._recent
        if recent and norm <= _SPIKE * recent[-1]:  # spares the usual step the search for the largest
            recent.append(norm)
            return False
        usual = max(recent, default=0.0)
        recent.append(norm)
        spikes = norm > _SPIKE * usual if usual else norm > _ABSURD_FOR_ITS_LOSS * max(1.0, abs(loss or 0))
        return spikes and norm > 1 and self._is_within_limit(step)

    def weights_spike(self, step: int, before: float, after: float, learning_rate: float | None, size: int) -> bool:
        """Whether an update moved the weights further than its gradient and learning rate can explain."""
        if not learning_rate or after < _WEIGHT_SPIKE * max(before, 1.0):
            return False
        reach = learning_rate * _OPTIMIZER_SLACK * max(*self._recent, math.sqrt(size), before)
        return after > reach and self._is_within_limit(step)

    def _is_within_limit(self, step: int) -> bool:
        self._examinations += 1
        if self._examinations <= _FREE_EXAMINATIONS + step // _STEPS_PER_FURTHER_EXAMINATION:
            return True
        self._examinations -= 1
        return False
