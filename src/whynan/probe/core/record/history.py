"""Loss and norms over the run, in constant memory, and what they say about divergence."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..base.evidence import number
from .plausibility import Usual, usual_size

_RECENT = 200
_SPREAD = 400
# Two losses may alternate, as in a GAN, so "now" is the peak of the last few steps.
_LATEST = 4


class Reading(NamedTuple):
    """One step. The weight norm is the one before its update."""

    step: int
    loss: float | None
    gradient_norm: float | None
    weight_norm: float | None
    learning_rate: float | None


@dataclass(frozen=True)
class Change:
    """A magnitude earlier in the run, and just before the bad step."""

    before: float = 0.0
    now: float = 0.0

    @property
    def factor(self) -> float:
        return abs(self.now / self.before) if self.before else 1.0


@dataclass(frozen=True)
class Growth:
    steps: int = 0
    loss: Change = Change()
    gradients: Change = Change()
    weights: Change = Change()
    rate: Change = Change()
    usual: Usual = Usual()  # noqa: RUF009
    # Training again from the first weights has shown that, where the run is too young for its history to.
    is_cured_by_lower_rate: bool = False

    def is_divergence(self, at_singularity: bool) -> bool:
        """Thresholds chosen by judgement. Loss and gradients also soar near a pole, so there it takes more."""
        loss, gradients, weights = self.loss.factor, self.gradients.factor, self.weights.factor
        if weights >= (30 if at_singularity else 6) and self.weights.now >= 30:
            return True
        if weights >= 3 and (loss >= 10 or gradients >= 1e3):
            return True
        return loss >= (1e5 if at_singularity else 100) and gradients >= 10

    @property
    def is_explosion(self) -> bool:
        """So vast that a first value near zero does not explain it."""
        is_loss_vast = min(self.loss.factor, abs(self.loss.now)) >= 1e5
        return is_loss_vast and (self.weights.factor >= 3 or self.gradients.factor >= 1e3)

    @property
    def is_flat(self) -> bool:
        return self.loss.factor < 5 and self.weights.factor < 3

    @property
    def weights_grew(self) -> bool:
        return self.weights.factor > 1.1 or self.is_cured_by_lower_rate

    def describe(self) -> str:
        named = {"loss": self.loss, "gradient norm": self.gradients, "weight norm": self.weights}
        if not self.rate.factor < 2:
            named["learning rate"] = self.rate
        moved = [(name, change) for name, change in named.items() if change.before and change.now != change.before]
        return ", ".join(f"{name} {change.before:.3g} -> {change.now:.3g}" for name, change in moved)


class History:
    """The latest steps in full, and the whole run at a stride that doubles as it fills."""

    def __init__(self, steps_kept_in_full: int = 0) -> None:
        self._capacity = max(_SPREAD, steps_kept_in_full)
        self._recent: deque[Reading] = deque(maxlen=_RECENT)
        self._spread: list[Reading] = []
        self._stride = 1

    def add(self, reading: Reading) -> None:
        self._recent.append(reading)
        if reading.step % self._stride == 0:
            self._spread.append(reading)
            if len(self._spread) > self._capacity:
                self._stride *= 2
                self._spread = [kept for kept in self._spread if kept.step % self._stride == 0]

    def correct_last(self, loss: float | None, gradient_norm: float | None) -> None:
        stale = self._recent.pop()
        self._recent.append(stale._replace(loss=loss, gradient_norm=gradient_norm))
        if self._spread and self._spread[-1] is stale:
            self._spread[-1] = self._recent[-1]

    def readings(self) -> list[Reading]:
        first_recent = self._recent[0].step if self._recent else 0
        return [reading for reading in self._spread if reading.step < first_recent] + list(self._recent)

    def growth(self, until_step: int) -> Growth:
        readings = [reading for reading in self.readings() if reading.step <= until_step]
        # The bad step's own loss and gradients are the symptom. Its weights are history.
        earlier = [reading for reading in readings if reading.step < until_step]
        series = (
            [reading.loss for reading in earlier],
            [reading.gradient_norm for reading in earlier],
            [reading.weight_norm for reading in readings],
            [reading.learning_rate for reading in readings],
        )
        lately = Growth(until_step, *_changes(series))
        # A run can blow up in its first steps, and then linger just below the largest float.
        overall = Growth(until_step, *_changes(series, from_first=True))
        chosen = overall if overall.is_explosion and not lately.is_divergence(at_singularity=True) else lately
        return replace(chosen, usual=Usual(*map(usual_size, series[:2])))

    def to_json(self) -> dict[str, list[Any]]:
        readings = self.readings()
        return {name: [number(reading[i]) for reading in readings] for i, name in enumerate(Reading._fields)}


def _changes(series: Sequence[list[float | None]], from_first: bool = False) -> tuple[Change, Change, Change, Change]:
    loss, gradients, weights, rate = (_change(each, from_first) for each in series)
    return loss, gradients, weights, rate


def _change(series: list[float | None], from_first: bool) -> Change:
    sizes = [value for value in series if value and math.isfinite(value)]
    if not sizes:
        return Change()
    first_half = sizes[: max(1, len(sizes) // 2)]
    # The first value alone may be near zero by chance; the median alone would call a return to it growth.
    before = max(sizes[0], sorted(first_half, key=abs)[(len(first_half) - 1) // 2], key=abs)
    return Change(sizes[0] if from_first else before, max(sizes[len(first_half) :][-_LATEST:] or sizes, key=abs))
