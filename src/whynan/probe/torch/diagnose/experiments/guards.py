"""Fixes for singularities: what to write at the faulty op, and a replay that has it written."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Callable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ....core.base.locations import Site, site_of
from ....core.replay.changes import GuardOp
from ....core.replay.guards import bound_for
from ....core.trace.graph import Op
from ...base import compat, internals
from ...base.code_templates import templates
from ...base.summaries import dtype_name
from ...replay.intervention import Intervention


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
    takes: Callable[[Any], bool] = torch.is_tensor
    # The same as a keyword of the call in the source.
    keyword: tuple[str, str] | None = None


def guard_for(op: Op, variant: int = 0) -> Guard | None:
    bound = bound_for(op, variant)
    if bound is not None:
        takes = _is_zero if bound.is_number else torch.is_tensor
        return Guard(bound.calls, bound.advice, bound.operand, templates().of_bound(bound), takes=takes)
    if op.name == "mul" and any(map(math.isinf, op.scalars)) and op.outputs[0].nan:
        large = f"{math.copysign(_mask_value(op.outputs[0].dtype), op.scalars[0]):.0e}".replace("e+0", "e")
        advice = "Multiply the mask by a large finite number"
        return Guard(("mul", "rmul", "imul"), advice, 1, large, example=f"mask * {large}", takes=_is_infinity)
    if "softmax" in op.name:
        return ATTENTION_WITHOUT_WEIGHTS
    if op.name in ("mean", *_MEAN_LOSSES) and op.inputs[0].size:
        return None
    return _REPLACEMENTS.get("nll_loss" if op.name.startswith("nll_loss") else op.name)


def _is_zero(operand: Any) -> bool:
    return isinstance(operand, numbers.Real) and operand == 0


def _is_infinity(operand: Any) -> bool:
    return isinstance(operand, float) and math.isinf(operand)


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


def _without_weights(func: Any, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **{**kwargs, "need_weights": False})


ATTENTION_WITHOUT_WEIGHTS = Guard(
    ("multi_head_attention_forward",),
    "Ask for no attention weights. That path gives 0 for a row that is fully masked",
    replacement=_without_weights,
    example="attention(query, key, value, ..., need_weights=False)",
    keyword=("need_weights", "False"),
)
_MEAN_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy",
                "binary_cross_entropy_with_logits")  # fmt: skip
_REPLACEMENTS = {
    **{
        name: Guard(
            (name,),
            "Use the biased estimate",
            replacement=_biased,
            example=f"x.{name}(..., correction=0)",
            keyword=("correction", "0"),
        )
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
        keyword=("zero_infinity", "True"),
    ),
}


class Rewriting(Intervention, TorchFunctionMode):
    prepares_batch = True

    def __init__(self) -> None:
        TorchFunctionMode.__init__(self)
        self.function_mode = self

    def site(self) -> Site | None:
        where, _ = self.run.locate()
        return site_of((where.or_else(self.run.call.where) if self.run.call else where).inner)

    def pass_on(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Stay on inside PyTorch's own Python functions, where the op may be."""
        if isinstance(func, FunctionType) and func.__module__ == "torch.nn.functional":
            return compat.call_with_mode_inside(self, func, types, args, kwargs)
        return func(*args, **kwargs)


class Guarded(Rewriting):
    def __init__(self, change: GuardOp, guard: Guard) -> None:
        super().__init__()
        self._guard = guard
        self._site = None if change.everywhere else change.op.inner_site
        self.was_applied = False
        self.in_updates = self if change.op.phase == "update" else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, guard = kwargs or {}, self._guard
        name = getattr(func, "__name__", "").strip("_").replace("linalg_", "")
        if name not in guard.calls or not self._at_site():
            return self.pass_on(func, types, args, kwargs)
        if guard.replacement is not None:
            self.was_applied = True
            return guard.replacement(func, *args, **kwargs)
        if guard.expression and len(args) > guard.operand and guard.takes(args[guard.operand]):
            self.was_applied = True
            guarded = eval(guard.expression.format("x"), {"torch": torch, "x": args[guard.operand]})
            if guard.operand == 0 and func.__name__.endswith("_") and not func.__name__.endswith("__"):
                guarded = args[0].copy_(guarded)
            args = (*args[: guard.operand], guarded, *args[guard.operand + 1 :])
        return func(*args, **kwargs)

    def _at_site(self) -> bool:
        return self._site is None or self.site() == self._site


class FinitelyMasked(Rewriting):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.pass_on(func, types, args, kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__") and isinstance(result, Tensor)):
            if _holds_minus_infinity(args[0]):
                args[0].clamp_(min=_mask_value(dtype_name(args[0].dtype)))
            return result
        return internals.tree_map(_finitely_masked, result)


def _finitely_masked(value: Any) -> Any:
    return value.clamp(min=_mask_value(dtype_name(value.dtype))) if _holds_minus_infinity(value) else value


def _holds_minus_infinity(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and bool((value == -math.inf).any())


def _mask_value(dtype: str) -> float:
    return -1e4 if dtype == "float16" else -1e9
