"""Experiments on precision: the same step, with some or all of it in another dtype."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core.lab import SwapDtype, Widen
from ..core.sites import site_of
from ..core.trace import Given
from . import ambient, internals
from .calls import Held
from .draws import Draws
from .replay import Intervention
from .tape import writes_in_place

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32}
_LEFT_ALONE = frozenset({"__get__", "__set__", "__len__", "__hash__", "dim", "size", "stride", "register_hook",
                         "requires_grad_", "retain_grad", "data_ptr", "untyped_storage", "numel"})  # fmt: skip


class Recast(Intervention, TorchFunctionMode):
    prepares_batch = True

    def __init__(self, change: Widen | SwapDtype, draws: Draws) -> None:
        TorchFunctionMode.__init__(self)
        self.function_mode = self
        self._change = change
        self._target: torch.dtype = getattr(torch, change.dtype if isinstance(change, Widen) else change.new)
        if isinstance(change, Widen):
            self._replaced = [dtype for dtype in _FLOATS if dtype.itemsize < self._target.itemsize]
        else:
            self._replaced = [getattr(torch, change.old)]
        self._everywhere = isinstance(change, SwapDtype) or not (change.modules or change.site)
        self._widens = isinstance(change, Widen)
        self.op_hooks = [draws.reuse()]
        self._stand_ins: dict[int, Tensor] = {}
        self._replaced_leaves: list[Tensor] = []

    def given(self, tensor: Tensor, held: Held, given: Given) -> Tensor:
        narrow = tensor.dtype
        is_widened_draw = self._widens and held in self.run.program.uniform_draws and self._in_scope_of_call()
        if not (self._everywhere or is_widened_draw) or tensor.requires_grad:
            return tensor
        tensor = self._convert(tensor)
        return Draws.lift_zeros(tensor, narrow) if is_widened_draw else tensor

    def buffer(self, module: nn.Module, name: str, tensor: Tensor) -> Tensor:
        return self._convert(tensor) if self._everywhere else tensor

    def stand_in(self, leaf: Tensor) -> Tensor:
        return self._stand_ins.get(id(leaf), leaf)

    def _convert(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return self._target if value in self._replaced else value
        if not isinstance(value, Tensor):
            return value
        if value.dtype is torch.complex64 and self._target is torch.float64:
            return value.to(torch.complex128)
        if value.dtype not in self._replaced:
            return value
        if self._everywhere and value.is_leaf and value.requires_grad:
            # A cast would narrow the gradient again on its way back.
            if id(value) not in self._stand_ins:
                self._stand_ins[id(value)] = value.detach().to(self._target).requires_grad_()
                self._replaced_leaves.append(value)  # so that its id stays its own
            return self._stand_ins[id(value)]
        return value.to(self._target)

    def _in_scope_of_call(self) -> bool:
        return self._everywhere or (
            isinstance(self._change, Widen) and self._change.whole_function and self._in_scope()
        )

    def _in_scope(self) -> bool:
        change = self._change
        if self._everywhere or not isinstance(change, Widen):
            return True
        where, modules = self.run.locate()
        if change.modules:
            return any(fnmatchcase(path, change.modules) for path in modules)
        site = site_of((where.or_else(self.run.call.where) if self.run.call else where).inner)
        if site is None or change.site is None or site.file != change.site.file:
            return False
        return site.function == change.site.function if change.whole_function else site.line == change.site.line

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "function")
        if name == "__get__" and isinstance(result := func(*args), torch.dtype):
            # Recurrent layers compare their weights' dtype with their input's before they compute.
            return self._convert(result) if self._in_scope() else result
        if name in _LEFT_ALONE or (name == "grad" and not self._everywhere):
            return func(*args, **kwargs)
        if not self._in_scope():
            return _call_narrowing_on_mismatch(func, args, kwargs)
        if _CASTS.get(name) in self._replaced:
            return args[0].to(self._target)
        if writes_in_place(name, kwargs) and args and isinstance(args[0], Tensor):
            rest, kwargs = internals.tree_map(self._convert, (args[1:], kwargs))
            return _call_narrowing_on_mismatch(func, (args[0], *rest), kwargs)
        if kwargs.get("out") is not None:
            return _call_narrowing_on_mismatch(func, args, kwargs)
        args, kwargs = internals.tree_map(self._convert, (args, kwargs))
        autocast = () if self._widens else tuple((kind, self._convert(dtype)) for kind, dtype in ambient.autocast_now())
        with ambient.autocast_as(autocast):
            result = func(*args, **kwargs)
        # A factory answers in the default dtype.
        return self._convert(result) if isinstance(result, Tensor) and not result.requires_grad else result


def _call_narrowing_on_mismatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A wide value stays wide until an op refuses to mix it, which is where the user would cast it back."""
    try:
        return func(*args, **kwargs)
    except RuntimeError:
        floats = [t for t in internals.tree_leaves((args, kwargs)) if isinstance(t, Tensor) and t.dtype in _FLOATS]
        if len({tensor.dtype for tensor in floats}) < 2:
            raise
    in_place = writes_in_place(func.__name__, kwargs)
    dtype = floats[0].dtype if in_place else min((tensor.dtype for tensor in floats), key=lambda dtype: dtype.itemsize)
    args, kwargs = internals.tree_map(lambda a: a.to(dtype) if any(a is t for t in floats) else a, (args, kwargs))
    return func(*args, **kwargs)
