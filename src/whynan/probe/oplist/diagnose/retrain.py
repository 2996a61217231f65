"""Train again at a lower rate, where the update is part of a compiled step and its rate is out of reach."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any, Callable, Dict, Tuple

import numpy as np

from ...core.base.errors import NotRun
from ..base.nodes import Ending

# A run's first state is kept, for this, only up to this size.
MOST_BYTES_KEPT = 16 << 20
State = Dict[int, Any]
Advance = Callable[[State], Tuple[Ending, State]]


def train(advance: Advance, state: State, weights: Container[int], divisor: float, updates: int) -> list[float]:
    """The common optimizers move a weight in proportion to the rate, so the move is divided in its place."""
    losses: list[float] = []
    while len(losses) <= updates and all(map(math.isfinite, losses[-1:])):
        ending, new = advance(state)
        if not ending.losses:
            raise NotRun("the step shows no loss")
        losses.append(sum(float(cell.data.sum()) for cell in ending.losses))
        state = {
            at: np.asarray(old + (new[at] - old) / divisor).astype(old.dtype) if at in weights else new[at]
            for at, old in state.items()
        }
    return losses
