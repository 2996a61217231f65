"""Reuse a replay's random numbers: another dtype or device would draw different ones from the same seed."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..base import internals
from ..record.calls import size_in_bytes
from . import intercept

_MOST_BYTES = 1 << 30
_UNIFORM = ("rand", "rand_like", "uniform")
_PURE_DRAWS = frozenset({*_UNIFORM, "randn", "randn_like", "bernoulli", "exponential", "multinomial", "randint",
                         "randint_like", "randperm", "random"})  # fmt: skip


class Draws:
    def __init__(self) -> None:
        self._recorded: dict[Any, list[Tensor]] = defaultdict(list)
        self._bytes = 0
        self.in_attention = False

    def record(self, proceed: intercept.Run, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = proceed(op, args, kwargs)
        if intercept.draws_random(op, args, kwargs):
            named = internals.named_arguments(op, args, kwargs)
            name = intercept.name_of(op)
            self.in_attention |= "attention" in name
            drawn = _drawn(name, named, result)
            if drawn is not None and self._bytes < _MOST_BYTES:
                self._bytes += size_in_bytes(drawn)
                self._recorded[_key(name, drawn)].append(drawn.detach().to("cpu", copy=True))
        return result

    def reuse(self) -> intercept.OpHook:
        remaining = {key: iter(drawn) for key, drawn in self._recorded.items()}

        def hook(proceed: intercept.Run, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            result = proceed(op, args, kwargs)
            if not intercept.draws_random(op, args, kwargs):
                return result
            name = intercept.name_of(op)
            drawn = _drawn(name, internals.named_arguments(op, args, kwargs), result)
            recorded = None if drawn is None else next(remaining.get(_key(name, drawn), iter(())), None)
            if drawn is None or recorded is None:
                return result
            drawn.copy_(recorded)
            if name == "native_dropout":
                result[0].copy_(args[0] * drawn * (1 / (1 - args[1]) if args[1] < 1 else 0))
            elif name in _UNIFORM:
                drawn.copy_(self.lift_zeros(drawn, recorded.dtype))
            return result

        return hook

    @staticmethod
    def lift_zeros(uniform: Tensor, drawn_in: torch.dtype) -> Tensor:
        """A 16-bit draw is exactly 0 every few hundred times. A wider one would have fallen inside that first step."""
        if drawn_in not in (torch.float16, torch.bfloat16) or uniform.element_size() == 2:
            return uniform
        return uniform.masked_fill(uniform == 0, torch.finfo(drawn_in).eps / 4)


def _key(name: str, drawn: Tensor) -> tuple[str, torch.Size]:
    """Where an accelerator has one kernel for dropout, the CPU draws the mask by itself."""
    return "bernoulli" if name == "native_dropout" else name, drawn.shape


def _drawn(name: str, named: dict[str, Any], result: Any) -> Tensor | None:
    if name == "native_dropout":
        return result[1] if named.get("train") is not False else None
    is_pure = name in _PURE_DRAWS or (name == "normal" and not isinstance(named.get("mean"), Tensor))
    return result if is_pure and isinstance(result, Tensor) else None
