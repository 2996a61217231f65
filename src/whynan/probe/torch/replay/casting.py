"""A function mode that computes the calls in its scope in another dtype."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...paths import PROBE_FOLDER
from ..base import compat, global_state, internals
from ..base.active_remedies import Unconvertible
from ..base.op_traits import writes_in_place

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32}
_LEGACY_TYPES = dict(zip(_FLOATS, ("HalfTensor", "BFloat16Tensor", "FloatTensor", "DoubleTensor")))
_LEFT_ALONE = frozenset({"__set__", "__len__", "__hash__", "dim", "size", "stride", "register_hook",
                         "requires_grad_", "retain_grad", "data_ptr", "untyped_storage", "numel"})  # fmt: skip


def _bits(dtype: torch.dtype) -> int:
    return torch.finfo(dtype).bits


def narrower_than(dtype: torch.dtype) -> list[torch.dtype]:
    return [each for each in _FLOATS if _bits(each) < _bits(dtype)]


class Casting(TorchFunctionMode):
    def __init__(self, target: torch.dtype, replaced: Sequence[torch.dtype], everywhere: bool) -> None:
        super().__init__()
        self._target, self._replaced, self._everywhere = target, replaced, everywhere
        self._widens = all(dtype in narrower_than(target) for dtype in replaced)

    def _in_scope(self) -> bool:
        return True

    def _placed(self, tensor: Tensor) -> Tensor:
        """On the device where it is to be converted."""
        return tensor

    def _convert(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return self._target if value in self._replaced else value
        if not isinstance(value, Tensor):
            return value
        value = self._placed(value)
        if value.dtype is torch.complex64 and self._target is torch.float64:
            return value.to(torch.complex128)
        return value.to(self._target) if value.dtype in self._replaced else value

    def _convert_legacy_type(self, kind: Any) -> Any:
        """`torch.cuda.HalfTensor`, or its name."""
        name = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else kind
        if not isinstance(name, str):
            return kind
        place, _, name = name.rpartition(".")
        is_replaced = any(_LEGACY_TYPES[dtype] == name for dtype in self._replaced)
        return f"{place}.{_LEGACY_TYPES[self._target]}" if is_replaced else kind

    def _before_write(self, written: Tensor, operands: Any) -> None:
        """A tensor that is written in place keeps its dtype."""

    @compat.hidden_from_compiler
    def convert_for_function(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """No mode sees an autograd Function being called. Its buffers stay as they are, since it may write them."""
        if not self._in_scope():
            return args
        with internals.no_function_modes():
            return tuple(self._convert(each) if _is_weight_or_in_graph(each) else each for each in args)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if compat.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "function")
        if name == "__get__":
            # Recurrent layers compare their weights' dtype with their input's before they compute.
            result = func(*args)
            return self._convert(result) if isinstance(result, torch.dtype) and self._in_scope() else result
        if name == "data_ptr" and args[0].dtype in self._replaced and self._in_scope() and _is_for_a_kernel():
            # Told the wider dtype above, the kernel would run past the end of the tensor.
            reason = f"a kernel that is not PyTorch's takes a {args[0].dtype} tensor that cannot be converted"
            raise Unconvertible(self, reason)
        if name in _LEFT_ALONE or (name == "grad" and not self._everywhere):
            return func(*args, **kwargs)
        if not self._in_scope():
            return _call_narrowing_on_mismatch(func, args, kwargs)
        if _CASTS.get(name) in self._replaced:
            return self._placed(args[0]).to(self._target)
        if name == "type" and len(args) > 1:
            args = (args[0], self._convert_legacy_type(args[1]), *args[2:])
        if writes_in_place(name, kwargs) and args and isinstance(args[0], Tensor):
            rest, kwargs = internals.tree_map(self._convert, (args[1:], kwargs))
            self._before_write(args[0], rest)
            return _call_narrowing_on_mismatch(func, (args[0], *rest), kwargs)
        if kwargs.get("out") is not None:
            return _call_narrowing_on_mismatch(func, args, kwargs)
        args, kwargs = internals.tree_map(self._convert, (args, kwargs))
        autocast = (
            () if self._widens else tuple((kind, self._convert(dtype)) for kind, dtype in global_state.autocast_now())
        )
        with global_state.autocast_as(autocast):
            result = func(*args, **kwargs)
        # A factory answers in the default dtype.
        return self._convert(result) if isinstance(result, Tensor) and not result.requires_grad else result


def _is_weight_or_in_graph(value: Any) -> bool:
    return isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and value.requires_grad)


def _is_for_a_kernel() -> bool:
    """Whether the caller of `data_ptr` may pass it to a kernel. PyTorch only compares addresses, outside `cuda`."""
    frame = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__" and frame.f_back is not None:
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    is_probe = frame.f_code.co_filename.startswith(PROBE_FOLDER)
    return bool(module.startswith("torch.cuda.") or not (module.startswith("torch.") or is_probe))


def _call_narrowing_on_mismatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A wide value stays wide until an op refuses to mix it, which is where the user would cast it back."""
    try:
        return func(*args, **kwargs)
    except RuntimeError:
        floats = [t for t in compat.tree_leaves((args, kwargs)) if isinstance(t, Tensor) and t.dtype in _FLOATS]
        if len({tensor.dtype for tensor in floats}) < 2:
            raise
    in_place = writes_in_place(func.__name__, kwargs)
    dtype = floats[0].dtype if in_place else min((tensor.dtype for tensor in floats), key=_bits)
    args, kwargs = internals.tree_map(lambda a: a.to(dtype) if any(a is t for t in floats) else a, (args, kwargs))
    return func(*args, **kwargs)
