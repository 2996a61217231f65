"""The latest steps in detail: what an onset is looked for in."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..base.locations import Site

LENGTH = 512
NEW_OPTIMIZER, NEW_WEIGHTS, EVAL_MODE = "new optimizer", "new weights", "eval mode"


class Norms(NamedTuple):
    """One for each tensor. Steps that have the same tensors share their `keys`."""

    keys: Sequence[Hashable] = ()
    values: Sequence[float] = ()


class Moment(NamedTuple):
    step: int
    updates: int
    loss: float | None
    gradient_norm: float | None
    rate: float | None
    # Tells the losses of a script that has several apart.
    objective: Hashable = None
    gradients: Norms = Norms()
    weights: Norms = Norms()
    buffers: Norms = Norms()


class Event(NamedTuple):
    """The script changed its training before this step."""

    step: int
    kind: str
    site: Site | None = None
    # The keys of the weights concerned.
    keys: Sequence[Hashable] = ()


class Timeline:
    def __init__(self) -> None:
        self.moments: deque[Moment] = deque(maxlen=LENGTH)
        self.events: deque[Event] = deque(maxlen=16)

    def begin_again(self) -> None:
        """After a rollback, what went before did not lead here."""
        self.moments.clear()
        self.events.clear()

    def at(self, step: int) -> Moment:
        return min(self.moments, key=lambda moment: abs(moment.step - step))
