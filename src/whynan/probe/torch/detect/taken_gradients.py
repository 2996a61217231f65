"""Measure gradients on their way, for an engine that takes them out of `.grad` during the pass, as ZeRO does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

from torch import Tensor

from ..base import measure


class TakenGradients:
    def __init__(self, leaves: Sequence[Tensor], guarded: Callable[..., Any]) -> None:
        self._guarded = guarded
        self._norms: list[Tensor] = []
        self._hooks = [leaf.register_hook(self._see) for leaf in leaves]

    def _see(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._norms += self._guarded(measure.norms_on_device, [gradient]) or ()

    def norms(self) -> list[Tensor]:
        """They are still on the device. The pass must be over."""
        while self._hooks:
            self._hooks.pop().remove()
        return self._norms
