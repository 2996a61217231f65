"""How large a loss and a gradient may be, for a run that trains. A finite 1e200 is no cure."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

# Chosen by judgement: a hard batch stays well inside these, and a clamp at a pole well outside.
_LOSS_FACTOR, _GRADIENT_FACTOR = 30, 300
_LARGEST_FIRST_LOSS, _LARGEST_FIRST_GRADIENT = 1e6, 1e7
# A policy's loss hovers around 0, which says nothing of its scale.
_LEAST_USUAL = 0.1


class Usual(NamedTuple):
    """None before the first step."""

    loss: float | None = None
    gradient_norm: float | None = None

    def objection(self, loss: float | None, gradient_norm: float | None = None, slack: float = 1.0) -> str | None:
        for name, value, usual, factor, first in (
            ("loss", loss, self.loss, _LOSS_FACTOR, _LARGEST_FIRST_LOSS),
            ("gradient norm", gradient_norm, self.gradient_norm, _GRADIENT_FACTOR, _LARGEST_FIRST_GRADIENT),
        ):
            limit = first if usual is None else factor * max(usual, _LEAST_USUAL)
            if value is not None and not abs(value) <= slack * limit:
                return f"a {name} of {value:.3g}" + (f", where {usual:.3g} is usual" if usual else "")
        return None


def usual_size(values: Iterable[float | None]) -> float | None:
    """The larger of the first and of what three quarters stay under, so that a late blow-up does not count."""
    sizes = [abs(value) for value in values if value is not None and math.isfinite(value)]
    return max(sizes[0], sorted(sizes)[(len(sizes) - 1) * 3 // 4]) if sizes else None
