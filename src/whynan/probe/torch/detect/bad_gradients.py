"""Tell when the script, or its loss scaler, has thrown a pass's bad gradients away."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..base import measure


class BadGradients:
    def __init__(self, leaves: Sequence[Tensor], engine: Any) -> None:
        """An `engine` takes the gradients out of sight, and counts the updates that it skips."""
        self.weight = next(filter(has_bad_gradient, leaves), None)
        self.engine = engine and weakref.ref(engine)
        self._skipped = getattr(engine, "skipped_steps", None)

    @property
    def are_gone(self) -> bool:
        if self.engine is not None:
            return self._skipped is None or getattr(self.engine(), "skipped_steps", None) != self._skipped
        return self.weight is None or not has_bad_gradient(self.weight)


def has_bad_gradient(leaf: Tensor) -> bool:
    gradient = measure.gradient_of(leaf)
    return gradient is not None and not measure.is_finite(gradient)
