"""What an experiment alters in a replay."""

from __future__ import annotations

from collections import Counter
from typing import Any, Dict, Tuple

import torch
from torch import Tensor

from ...core.trace.graph import Input, Role
from ..record.calls import Args, Function, Kwargs, is_random, mapped, tensors_in, writes_in_place

# The random numbers of the unchanged step, by the op's name and its turn among those of that name.
Draws = Dict[Tuple[str, int], Tensor]

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# Neither 0 nor large, so that it serves as a bias, a scale or a variance.
_FILL = 0.01


class Unchanged:
    allows_autocast = True

    def given(self, tensor: Tensor, given: Input) -> Tensor:
        return tensor

    def run(self, func: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
        return func(*args, **kwargs)


class Filled(Unchanged):
    def __init__(self, *roles: Role) -> None:
        self._roles = roles

    def given(self, tensor: Tensor, given: Input) -> Tensor:
        if given.role not in self._roles or not tensor.is_floating_point() or tensor.is_sparse:
            return tensor
        if not (tensor.isnan() | (tensor == float("inf"))).any() and given.role is not Role.BATCH:
            return tensor.abs() if given.name.endswith("running_var") else tensor  # -inf alone is a mask
        return tensor.masked_fill(~tensor.isfinite(), 0 if given.role is Role.BATCH else _FILL)


class SamplesReplaced(Unchanged):
    """Other samples take the suspects' places, so that every shape stays the same."""

    def __init__(self, size: int, samples: tuple[int, ...]) -> None:
        others = sorted(set(range(size)) - set(samples))
        self._order = [others[i % len(others)] if i in samples else i for i in range(size)]

    def given(self, tensor: Tensor, given: Input) -> Tensor:
        fits = given.role is Role.BATCH and tensor.dim() and len(tensor) == len(self._order)
        return tensor[self._order] if fits else tensor


class Drawing(Unchanged):
    """Each dtype and device has a random stream of its own, so a moved step takes the numbers drawn here."""

    def __init__(self, draws: Draws) -> None:
        self._draws = draws
        self._turns: Counter[str] = Counter()

    def run(self, func: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
        is_dropout = "dropout" in name and "alpha" not in name
        if not is_random(name) or not (args and (is_dropout or "dropout" not in name)) or "rrelu" in name:
            return func(*args, **kwargs)
        self._turns[name] += 1
        drawn = func(torch.ones_like(args[0]), *args[1:], **kwargs) if is_dropout else func(*args, **kwargs)
        first = self._draws.setdefault((name, self._turns[name]), drawn.detach().clone())
        if first.shape == drawn.shape:
            drawn.data.copy_(first)
        if not is_dropout:
            return drawn
        return args[0].mul_(drawn) if writes_in_place(name) else args[0] * drawn


class Moved(Drawing):
    """The whole step in a wider dtype or, with none, on the CPU."""

    allows_autocast = False

    def __init__(self, draws: Draws, dtype: torch.dtype | None) -> None:
        super().__init__(draws)
        self._dtype = dtype
        self._narrower = _FLOATS[: _FLOATS.index(dtype)] if dtype else ()
        self._conversions = ("half", "bfloat16", "float") if dtype else ("cuda",)

    def given(self, tensor: Tensor, given: Input) -> Tensor:
        moved: Tensor = self._moved(tensor)
        return moved

    def _moved(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(self._moved(value.dtype) if self._dtype else "cpu")
        if self._dtype:
            return self._dtype if value in self._narrower else value
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def run(self, func: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
        if name in self._conversions:
            return args[0].to(self._dtype or "cpu")
        args, kwargs = mapped((args, kwargs), self._moved, (Tensor, torch.dtype, torch.device))
        result = super().run(func, name, args, kwargs)
        return mapped(result, self._moved) if tensors_in(result) else result
