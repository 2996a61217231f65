"""Whether the gradients that an update takes are still those that the probe has checked, or smaller."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from . import internals

# They replace a tensor's values, or hand its memory to code that no mode sees.
_SIDE_DOORS = frozenset({
    "__set__", "numpy", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage", "_typed_storage",
})  # fmt: skip
_SCALINGS = frozenset({"mul_", "__imul__", "_foreach_mul_"})


class Custody:
    """Versions miss a write through `.data`, and the tape misses other threads, so it takes both."""

    def __init__(self) -> None:
        # By a gradient's id; None once it has been clipped. Empty when any may have changed.
        self.versions: dict[int, int | None] = {}
        self.norm = 0.0

    def take(self, leaves: Iterable[Tensor], norm: float) -> None:
        gradients = [gradient for leaf in leaves if (gradient := leaf.grad) is not None]
        self.versions, self.norm = {id(gradient): internals.version_of(gradient) for gradient in gradients}, norm

    def give_up(self) -> None:
        self.versions = {}

    def holds(self, gradient: Tensor | None) -> bool:
        if gradient is None or id(gradient) not in self.versions:
            return False
        return self.versions[id(gradient)] in (None, internals.version_of(gradient))

    def note_call(self, name: str, args: Any, kwargs: dict[str, Any], writes: bool) -> None:
        """Before the call runs."""
        if name in _SCALINGS and len(args) == 2 and _is_fraction(args[1]):
            scaled = args[0] if isinstance(args[0], (list, tuple)) else args[:1]
            self.versions.update({id(gradient): None for gradient in scaled if self.holds(gradient)})
        elif writes or name in _SIDE_DOORS or kwargs.get("out") is not None:
            self.give_up()


def _is_fraction(factor: Any) -> bool:
    if type(factor) is Tensor and factor.is_cpu and factor.is_floating_point() and not factor.dim():
        factor = factor.item() if internals.values_are_real() else None
    return isinstance(factor, (int, float)) and 0 <= factor <= 1
