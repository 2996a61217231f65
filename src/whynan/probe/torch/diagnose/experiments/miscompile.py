"""Find the op that a compiler gets wrong, by compiling suspects on the inputs that they have in eager mode."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ....core.base.errors import NotRun
from ....core.trace.graph import Op
from ...base import measure
from ...replay import intercept
from ...replay.isolated_op import IsolatedOp

_MOST_SUSPECTS = 32
_MOST_BYTES = 64 << 20
# A compiler emits these as the processor's own instructions. It has its own formulas for the rest.
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "neg", "abs", "clamp", "where", "clone", "to_copy", "copy", "relu")


class CandidateOps:
    def __init__(self) -> None:
        self.found: list[tuple[Op, IsolatedOp]] = []

    def __call__(self, op: Op, isolated: IsolatedOp, outputs: list[Tensor | None], run: intercept.Run) -> None:
        has_formula = torch.Tag.pointwise in isolated.func.tags and op.name not in _ARITHMETIC
        is_sound = all(output is None or measure.is_finite(output) for output in outputs)
        fits = len(self.found) < _MOST_SUSPECTS and isolated.size <= _MOST_BYTES
        if op.compiled and has_formula and is_sound and fits and not isolated.func.name().endswith("_"):
            self.found.append((op, isolated.kept_with(outputs)))

    def first_wrong(self) -> tuple[Op, IsolatedOp] | None:
        funcs = [isolated.func for _, isolated in self.found]

        def all_of_them(arguments: list[tuple[Any, dict[str, Any]]]) -> list[Any]:
            return [func(*args, **kwargs) for func, (args, kwargs) in zip(funcs, arguments)]

        try:
            with torch.no_grad():
                results = torch.compile(all_of_them)([(isolated.args, isolated.kwargs) for _, isolated in self.found])
        except Exception as error:
            raise NotRun(f"the compiler raised {type(error).__name__}") from None
        wrong = (suspect for suspect, result in zip(self.found, results) if not measure.is_finite(result))
        return next(wrong, None)
