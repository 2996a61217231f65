"""Fixes for singularities: what to write at the guilty op, and a replay that has it written."""

from __future__ import annotations

import math
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Callable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core import source
from ..core.breakage import is_matrix_op
from ..core.lab import Advice, GuardOp
from ..core.sites import site_of
from ..core.trace import LARGEST, SIXTEEN_BIT, Op
from . import internals
from .replay import Intervention

_DIVISIONS = ("div", "true_divide", "divide", "truediv", "itruediv", "idiv")
_MATRIX_CALLS = ("inverse", "inv", "solve", "cholesky", "eigh", "eig", "eigvalsh", "svd", "svdvals", "logdet",
                 "slogdet", "det", "qr", "pinv", "pinverse", "lstsq")  # fmt: skip


@dataclass(frozen=True)
class Guard:
    """Either an expression around one operand, or a replacement for the whole call."""

    calls: tuple[str, ...]
    advice: str
    operand: int = 0
    # With {0} for the operand. The replay evaluates this same text, so what is shown is what was tried.
    expression: str | None = None
    replacement: Callable[..., Any] | None = None
    example: str | None = None


def guard_for(op: Op) -> Guard | None:
    name = op.name
    dtype = next((value.dtype for value in (*op.outputs, *op.inputs) if value.dtype in LARGEST), "float32")
    tiny = "1e-4" if dtype == "float16" else "1e-8"
    margin = "1e-2" if dtype in SIXTEEN_BIT else "1e-6"
    floor = f"{{0}}.clamp(min={tiny})"
    if name in ("sqrt", "rsqrt", "log", "log2", "log10", "lgamma", "digamma"):
        return Guard((name,), f"Keep the operand of {name} above 0", expression=floor)
    if name == "pow" and op.inputs and op.inputs[0].magnitude < 1e4:
        return Guard(("pow", "ipow"), "Keep the base of the power above 0", expression=floor)
    if name in ("div", "reciprocal") and len(op.inputs) == (2 if name == "div" else 1):
        return _division(op, tiny)
    if name in ("acos", "asin", "atanh", "erfinv"):
        inside = f"{{0}}.clamp(-1 + {margin}, 1 - {margin})"
        return Guard((name, f"arc{name[1:]}"), f"Keep the operand of {name} inside (-1, 1)", expression=inside)
    if name in ("acosh", "log1p", "logit"):
        bounds = {"acosh": f"min=1 + {margin}", "log1p": f"min=-1 + {margin}", "logit": f"{margin}, 1 - {margin}"}
        inside = f"{{0}}.clamp({bounds[name]})"
        return Guard((name, f"arc{name[1:]}"), f"Keep the operand of {name} inside its domain", expression=inside)
    if name in ("exp", "expm1"):
        ceiling = f"{{0}}.clamp(max={10 if dtype == 'float16' else 30})"
        return Guard((name,), f"Cap the operand of {name}", expression=ceiling)
    if name == "xlogy":
        return Guard((name,), "Keep the second operand of xlogy above 0", 1, floor)
    if name in ("atan2", "hypot"):
        return Guard((name, "arctan2"), f"Move {name} off the origin", 1, f"({{0}} + {margin})")
    if is_matrix_op(name):
        ridge = "({0} + 1e-4 * torch.diag(torch.linspace(1, 2, {0}.shape[-1])).to({0}))"
        return Guard(_MATRIX_CALLS, "Add a small ridge to the matrix", expression=ridge)
    if name in ("mean", *_MEAN_LOSSES) and op.inputs[0].size:
        return None
    return _REPLACEMENTS.get("nll_loss" if name.startswith("nll_loss") else name)


def _division(op: Op, tiny: str) -> Guard:
    divisor = op.inputs[-1]
    calls, operand = (_DIVISIONS, 1) if op.name == "div" else (("reciprocal",), 0)
    if divisor.dtype not in LARGEST:
        return Guard(calls, "Keep the count that is divided by at 1 or more", operand, "{0}.clamp(min=1)")
    expression = f"{{0}}.clamp(min={tiny})" if divisor.low >= 0 else f"({{0}} + {tiny})"
    return Guard(calls, "Keep the divisor away from 0", operand, expression)


def _biased(func: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs = {name: value for name, value in kwargs.items() if name not in ("unbiased", "correction")}
    return func(*(arg for arg in args if not isinstance(arg, bool)), **kwargs, correction=0)


def _mean_or_zero(func: Any, values: Tensor, *args: Any, **kwargs: Any) -> Any:
    return func(values, *args, **kwargs) if values.numel() else values.sum()


def _loss_per_counted_label(func: Any, logits: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    counted = (target != kwargs.get("ignore_index", -100)).sum().clamp(min=1)
    return func(logits, target, *args, **{**kwargs, "reduction": "sum"}) / counted


def _impossible_targets_as_zero(func: Any, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **{**kwargs, "zero_infinity": True})


_MEAN_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy",
                "binary_cross_entropy_with_logits")  # fmt: skip
_REPLACEMENTS = {
    **{
        name: Guard((name,), "Use the biased estimate", replacement=_biased, example=f"x.{name}(..., correction=0)")
        for name in ("std", "var", "std_mean", "var_mean")
    },
    **{
        name: Guard(
            ("mean", *_MEAN_LOSSES),
            "Let an empty selection count as 0",
            replacement=_mean_or_zero,
            example="losses.sum() / max(losses.numel(), 1)",
        )
        for name in ("mean", *_MEAN_LOSSES)
    },
    "nll_loss": Guard(
        ("cross_entropy", "nll_loss"),
        "Sum the loss, and divide by a count of labels that is at least 1",
        replacement=_loss_per_counted_label,
        example='F.cross_entropy(logits, labels, reduction="sum") / (labels != ignore_index).sum().clamp(min=1)',
    ),
    "ctc_loss": Guard(
        ("ctc_loss",),
        "Let impossible targets count as 0",
        replacement=_impossible_targets_as_zero,
        example="F.ctc_loss(..., zero_infinity=True)",
    ),
}


def advise(change: GuardOp) -> Advice | None:
    guard, site = guard_for(change.op), change.op.inner_site
    if guard is None:
        return None
    code = guard.example or (guard.expression or "").format("x")
    if change.everywhere or site is None:
        return Advice(f"{guard.advice}, at every {change.op.name} of the step.", code)
    if guard.expression:
        code = source.with_operand_wrapped(site, guard.calls, guard.operand, guard.expression) or code
    return Advice(f"{guard.advice}, at {site}.", code)


class _Rewriting(Intervention, TorchFunctionMode):
    prepares_batch = True

    def __init__(self) -> None:
        TorchFunctionMode.__init__(self)
        self.function_mode = self

    def pass_on(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Stay on inside PyTorch's own Python functions, where the op may be."""
        redispatch = getattr(torch.overrides, "redispatch_function", None)
        if redispatch is None or not isinstance(func, FunctionType) or func.__module__ != "torch.nn.functional":
            return func(*args, **kwargs)
        with self:
            return redispatch(func, types, args, kwargs)


class Guarded(_Rewriting):
    def __init__(self, change: GuardOp, guard: Guard) -> None:
        super().__init__()
        self._guard = guard
        self._site = None if change.everywhere else change.op.inner_site

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, guard = kwargs or {}, self._guard
        name = getattr(func, "__name__", "").strip("_").replace("linalg_", "")
        if name not in guard.calls or not self._at_site():
            return self.pass_on(func, types, args, kwargs)
        if guard.replacement is not None:
            return guard.replacement(func, *args, **kwargs)
        if guard.expression and len(args) > guard.operand and isinstance(args[guard.operand], Tensor):
            guarded = eval(guard.expression.format("x"), {"torch": torch, "x": args[guard.operand]})
            if guard.operand == 0 and func.__name__.endswith("_") and not func.__name__.endswith("__"):
                guarded = args[0].copy_(guarded)
            args = (*args[: guard.operand], guarded, *args[guard.operand + 1 :])
        return func(*args, **kwargs)

    def _at_site(self) -> bool:
        if self._site is None:
            return True
        where, _ = self.run.locate()
        return site_of((where.or_else(self.run.call.where) if self.run.call else where).inner) == self._site


class FinitelyMasked(_Rewriting):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.pass_on(func, types, args, kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__") and isinstance(result, Tensor)):
            if _holds_minus_infinity(args[0]):
                args[0].clamp_(min=_mask_value(args[0]))
            return result
        return internals.tree_map(lambda r: r.clamp(min=_mask_value(r)) if _holds_minus_infinity(r) else r, result)


def _holds_minus_infinity(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and bool((value == -math.inf).any())


def _mask_value(tensor: Tensor) -> float:
    return -1e4 if tensor.dtype is torch.float16 else -1e9
