"""A loss that has risen far above its own past, and stays there. The thresholds are chosen by judgement."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable
from statistics import median
from typing import NamedTuple

_UPDATES_IN_A_BLOCK, _MOST_BLOCKS = 8, 64
_CALM_BLOCKS, _HIGH_BLOCKS = 3, 5
_MOST_OBJECTIVES = 4
_VAST = 1e4


class Rise(NamedTuple):
    # The first step of the high stretch, and the loss before it and now.
    step: int
    before: float
    now: float
    # The numbers alone show that the run is lost. Any other rise may be a new task, or moving targets.
    is_beyond_doubt: bool


class _Curve:
    def __init__(self, first: float) -> None:
        self.first = first
        self.filling: list[float] = []
        self.began_at = self.last_step = 0
        # The first step of each block, its median, and its spread.
        self.blocks: deque[tuple[int, float, float]] = deque(maxlen=_MOST_BLOCKS)


class InstabilityDetector:
    def __init__(self) -> None:
        self._curves: dict[Hashable, _Curve] = {}

    def add(self, step: int, updates: int, loss: float | None, objective: Hashable = None) -> Rise | None:
        if loss is None or not math.isfinite(loss):
            return None
        curve = self._curves.get(objective)
        if curve is None:
            if len(self._curves) >= _MOST_OBJECTIVES:
                del self._curves[next(iter(self._curves))]
            curve = self._curves[objective] = _Curve(loss)
        curve.began_at, curve.last_step = curve.began_at if curve.filling else step, step
        curve.filling.append(loss)
        if len(curve.filling) < _UPDATES_IN_A_BLOCK * max(1, round(step / updates) if updates else 1):
            return None
        ranked, curve.filling = sorted(curve.filling), []
        curve.blocks.append((curve.began_at, median(ranked), ranked[-2] - ranked[1]))
        # Adversaries take turns, and each one's loss rises when the other learns.
        has_rival = any(other is not curve and other.last_step >= curve.began_at for other in self._curves.values())
        return _rise_of(curve, has_rival, _HIGH_BLOCKS)

    def at_the_end(self) -> Rise | None:
        """One that was too short to judge."""
        return _rise_of(next(iter(self._curves.values())), False, 1) if len(self._curves) == 1 else None

    def is_back_at(self, rise: Rise) -> bool:
        levels = [level for curve in self._curves.values() for _, level, _ in list(curve.blocks)[-_CALM_BLOCKS:]]
        return bool(levels) and max(levels) <= rise.before + min(abs(rise.before), 0.2 * (rise.now - rise.before))

    def begin_again(self, is_normal: bool) -> None:
        """The present level has proved normal; or else it has been taken back, and the lower past still holds."""
        for curve in self._curves.values():
            levels = [level for _, level, _ in curve.blocks]
            if is_normal:
                curve.first = max([curve.first, *levels[-1:]])
                curve.blocks.clear()
            while curve.blocks and curve.blocks[-1][1] > 2 * abs(min(levels)):
                curve.blocks.pop()
            curve.filling = []

    def forget(self) -> None:
        self._curves.clear()


def _rise_of(curve: _Curve, has_rival: bool, fewest_blocks: int) -> Rise | None:
    levels = [level for _, level, _ in curve.blocks]
    if len(levels) < fewest_blocks or levels[-1] <= min(curve.first, min(levels) * 1.1):
        return None
    calm = [sorted(levels[at : at + _CALM_BLOCKS]) for at in range(len(levels) - _CALM_BLOCKS + 1 - fewest_blocks)]
    best = min(calm, key=lambda window: window[1], default=[curve.first] * _CALM_BLOCKS)
    base = min(best[1], curve.first)
    limit = vast = _VAST * max(abs(curve.first), abs(base), 1e-3)
    progress = curve.first - base
    if not has_rival and min(levels) > 0 and progress > 0.2 * curve.first:
        limit = base + max(4 * (best[-1] - best[0]), min(0.3 * progress, 4 * base))
    count = next((at for at, level in enumerate(reversed(levels)) if level <= limit), len(levels))
    if count < fewest_blocks:
        return None
    now, earlier = levels[-1], levels[-min(count, _HIGH_BLOCKS - 1)]
    if now < vast and now - base < 0.7 * (earlier - base):
        return None
    is_at_chance = base < curve.first / 3 and 0.85 < now / curve.first < 1.15 and curve.blocks[-1][2] < 0.05 * now
    return Rise(curve.blocks[-count][0], base, now, now > vast or (is_at_chance and now > 0.98 * earlier))
