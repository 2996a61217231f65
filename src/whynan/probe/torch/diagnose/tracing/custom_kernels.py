"""Account for what Triton, an extension, a CUDA graph or NumPy writes. No mode sees it.

Such a kernel nearly always runs inside an autograd Function, which then stands in the trace as one op.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from ....core.trace.graph import FUNCTION, Input, Op, Role, Trace, Value
from ...base import compat, internals, measure
from ...replay import intercept
from ...replay.casting import Casting
from .storage_map import StorageMap

# Shared by the threads, as the backward pass of an accelerator has its own.
_following: list[RawKernels] = []


def apply_function(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for mode in internals.function_modes():
        if isinstance(mode, Casting):
            args = mode.convert_for_function(args)
    is_traced = _following and internals.has_dispatch_mode()
    if is_traced and internals.values_are_real() and not compat.tensors_are_fake(args):
        return _following[-1].follow(apply, args, kwargs)
    return apply(*args, **kwargs)


class _Open(threading.local):
    def __init__(self) -> None:
        self.functions: list[Op] = []


class RawKernels:
    def __init__(self, storage_map: StorageMap, trace: Trace, open_op: Callable[[str], Op]) -> None:
        self._storage_map, self._trace, self._open_op = storage_map, trace, open_op
        self._open = _Open()
        # Of those that wrote anything.
        self.names: dict[str, None] = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        _following.append(self)
        try:
            yield
        finally:
            _following.pop()

    @property
    def may_be_running(self) -> bool:
        return bool(self._open.functions)

    def value_of(self, tensor: Tensor, in_doubt: bool = False) -> Value:
        """Looking at each operand again would double the cost of a trace."""
        if in_doubt or self._open.functions or self._storage_map.is_only_allocated(tensor):
            written = self._storage_map.changed_unseen(tensor)
            if written is not None:
                self._credit(written)
        return self._storage_map.value_of(tensor)

    def made_from_array(self, tensor: Tensor) -> None:
        """Without NaN, it may as well be a mask or another constant."""
        if measure.has_nan(tensor):
            self._credit(tensor)

    def _credit(self, written: Tensor) -> None:
        if not self._open.functions:
            self.names["code outside PyTorch"] = None
            self._storage_map.register(written, Input(Role.UNTRACED, is_raw=True))
            return
        op = self._open.functions[-1]
        if not op.outputs:
            self.names[op.name] = None
            op.index, op.device = len(self._trace.ops), str(written.device)
            self._trace.ops.append(op)
        op.outputs.append(self._storage_map.write(op, written))

    def follow(self, apply: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = replace(self._open_op(args[0].__name__), kind=FUNCTION, is_builtin=False)
        given = _floats_in((args[1:], kwargs))
        self._enter(op, given)
        try:
            result = apply(*args, **kwargs)
            results = _floats_in(result)
            made = self._settle(results, given)
        finally:
            self._open.functions.pop()
        node = next(filter(None, map(internals.node_of, results)), None)
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            derivative = replace(op, phase="backward", forward=op, inputs=[*op.inputs, *made], outputs=[])
            node.register_prehook(partial(self._before_derivative, derivative))
            node.register_hook(self._after_derivative)
        return result

    def _before_derivative(self, derivative: Op, gradients: Any) -> None:
        self._enter(replace(derivative, outputs=[]), _floats_in(gradients))

    def _after_derivative(self, results: Any, gradients: Any) -> None:
        self._settle(_floats_in(results), _floats_in(gradients))
        self._open.functions.pop()

    def _enter(self, op: Op, operands: list[Tensor]) -> None:
        with internals.no_modes():
            op.inputs = [*map(self.value_of, operands), *op.inputs]
        self._open.functions.append(op)

    def _settle(self, results: list[Tensor], operands: list[Tensor]) -> list[Value]:
        with internals.no_modes():
            for tensor in results:
                if not self._storage_map.knows(tensor) and internals.storage_of(tensor):
                    self._credit(tensor)
            for tensor in operands:  # a kernel may write over them, to save memory
                self.value_of(tensor)
            return list(map(self.value_of, results))


def _floats_in(tree: Any) -> list[Tensor]:
    with internals.no_function_modes():
        return [tensor for tensor in intercept.tensors_of(tree) if tensor.is_floating_point() and tensor.numel()]
