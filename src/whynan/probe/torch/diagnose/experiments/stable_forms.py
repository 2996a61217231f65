"""A replay in which formulas are computed in their stable forms, as the patch has them."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ....core.patches import stable_forms
from .guards import Rewriting

_FUNCTIONS: dict[str, Any] = {
    "softplus": functional.softplus,
    "log_sigmoid": functional.logsigmoid,
    "log_softmax": torch.log_softmax,
    "logsumexp": torch.logsumexp,
}
_FOLLOWED = ("add", "radd", "sub", "rsub", "exp", "sigmoid", "softmax", "sum")


class StableForms(Rewriting):
    def __init__(self, file: str, lines: Container[int]) -> None:
        super().__init__()
        self._file, self._lines = file, lines
        # By a result's id: itself, so that the id stays its own, and the call that made it.
        self._made: dict[int, tuple[Tensor, str, Sequence[Any], dict[str, Any]]] = {}
        self.was_applied = False

    def _call_of(self, value: Any) -> tuple[str, Sequence[Any]] | None:
        return self._made[id(value)][1:3] if id(value) in self._made else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        site = self.site() if name in stable_forms.LOGS else None
        if site is not None and site.file == self._file and site.line in self._lines:
            form = stable_forms.match(
                name, args[0], self._call_of, lambda each: type(each) in (int, float) and each == 1
            )
            if form is not None:
                self.was_applied = True
                _, _, operands, options = self._made.get(id(form.with_axis), (None, "", (), {}))
                options = {key: each for key, each in options.items() if key in ("dim", "axis", "keepdim")}
                return _FUNCTIONS[form.function](
                    -form.operand if form.is_negated else form.operand, *operands[1:], **options
                )
        result = func(*args, **kwargs)
        if name in _FOLLOWED and isinstance(result, Tensor):
            is_reflected = name in ("radd", "rsub")
            self._made[id(result)] = result, name[is_reflected:], args[::-1] if is_reflected else args, kwargs
        return result
