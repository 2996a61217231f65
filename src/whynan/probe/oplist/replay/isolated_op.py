"""One op with its inputs, to run again on its device, on the CPU, or in a wider dtype."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.base.errors import NotRun
from ...core.replay import op_checks
from ...core.replay.results import OpCheck
from ...core.trace.graph import LARGEST, Op
from ..base import arrays
from ..base.nodes import CPU, Node

_TO_FLOAT64 = dict.fromkeys(("float16", "bfloat16", "float32"), "float64")


@dataclass(frozen=True)
class Reference:
    """What an op's outputs should be, and how far rounding may take each from that."""

    outputs: list[Any]
    tolerances: list[float]

    def objection_to(self, outputs: Sequence[Any]) -> str | None:
        for output, expected, allowed in zip(outputs, self.outputs, self.tolerances):
            if expected is None or not arrays.is_float(output) or output.shape != expected.shape:
                continue
            defined = np.isfinite(expected)
            actual, expected = output.astype(np.float64)[defined], expected[defined]
            not_finite, error = int((~np.isfinite(actual)).sum()), arrays.largest(actual - expected)
            size, limit = arrays.largest(expected), LARGEST[output.dtype.name]
            if objection := op_checks.objection(not_finite, output.size, error, size, allowed, limit):
                return objection
        return None


@dataclass
class IsolatedOp:
    node: Node
    inputs: list[Any]
    # The result that made it a suspect.
    seen: list[Any]

    @property
    def is_repeatable(self) -> bool:
        is_plain = all(isinstance(each, np.ndarray) for each in (*self.inputs, *self.seen))
        return is_plain and not self.node.is_random and any(map(arrays.is_float, self.seen))

    @property
    def size(self) -> int:
        return sum(each.nbytes for each in self.inputs)

    def run(self, device: str | None = None) -> list[Any]:
        return self.compared(self.node.compute(self.inputs, device or self.node.device, {}))

    def compared(self, outputs: list[Any]) -> list[Any]:
        """Those that all devices agree on. A forward op's further outputs are scratch space for its derivative."""
        return outputs[: 3 if self.node.place.phase != "forward" else 1]

    def reference(self) -> Reference:
        """From the CPU. The tolerance is measured: by the CPU's own error, and by shaking the inputs' last bits."""
        narrow = self.run(CPU)
        dtypes = [each.dtype.name for each in (*self.inputs, *narrow) if arrays.is_float(each)]
        rounding = max((_rounding_of(dtype, self.node.device) for dtype in dtypes), default=2.0**-23)
        wide = [each.astype(np.float64) if arrays.is_float(each) else each for each in self.inputs]
        try:
            exact = self.node.compute(wide, CPU, _TO_FLOAT64)
            shaken = self.node.compute(_shaken(wide, rounding), CPU, _TO_FLOAT64)
        except NotRun:
            exact = shaken = narrow
            with contextlib.suppress(NotRun):
                shaken = self.node.compute(_shaken(self.inputs, rounding), CPU, {})
        expected, tolerances = [], []
        for same_dtype, right, other in zip(narrow, exact, shaken):
            is_comparable = arrays.is_float(same_dtype) and same_dtype.shape == right.shape == other.shape
            # What overflows the real dtype on the CPU too is not the device's doing.
            right = (
                np.where(np.isfinite(arrays.numbers_of(same_dtype)), _wide(right), np.nan) if is_comparable else None
            )
            expected.append(right)
            tolerances.append(self._tolerance(right, same_dtype, other, rounding) if is_comparable else 0.0)
        return Reference(expected, tolerances)

    def _tolerance(self, right: Any, same_dtype: Any, shaken: Any, rounding: float) -> float:
        terms = max((each.size for each in self.inputs), default=1) / max(right.size, 1)
        noise = arrays.largest(_wide(same_dtype) - right) + arrays.largest(_wide(shaken) - right)
        tiny = arrays.TINY[same_dtype.dtype.name]
        return op_checks.tolerance(self.node.kind, arrays.largest(right), noise, terms, rounding, tiny)

    def op_check(self, op: Op, deadline: float, keep_trying: int = 2) -> OpCheck:
        reference = None
        with contextlib.suppress(NotRun):
            reference = self.reference()

        def objection_to(outputs: list[Any]) -> str | None:
            if reference is not None:
                return reference.objection_to(outputs)
            return None if all(map(arrays.is_finite, outputs)) else "not finite"

        seen = self.compared(self.seen)
        found = op_checks.objections(objection_to(seen), lambda: objection_to(self.run()), deadline, keep_trying)
        broken = list(filter(None, found))
        if not broken and not all(map(arrays.is_finite, seen)):
            # It is as bad as the CPU's result, or so near the edge that rounding decides.
            return OpCheck(op, len(found), len(found), cpu_sound=False)
        return OpCheck(op, len(found), len(broken), None if reference is None else True, next(iter(broken), ""))


def _rounding_of(dtype: str, device: str) -> float:
    """On CUDA, these frameworks compute float32 products with TF32's 10 bits by default."""
    return 2.0**-10 if dtype == "float32" and device.startswith("cuda") else arrays.ROUNDING[dtype]


def _wide(data: Any) -> Any:
    return data.astype(np.float64)


def _shaken(inputs: list[Any], rounding: float) -> list[Any]:
    generator = np.random.RandomState(0)
    return [
        np.asarray(_wide(each) * (1 + rounding * generator.uniform(-1, 1, each.shape))).astype(each.dtype)
        if arrays.is_float(each)
        else each
        for each in inputs
    ]
