"""The experiment on state: the same step, from finite weights, buffers and allocations."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor, nn

from ....core.trace.graph import Input, Role
from ....core.trace.origin import ALLOCATIONS
from ...base import internals, measure
from ...base.ordinary_values import ORDINARY
from ...record.calls import Held
from ...replay import intercept
from ...replay.intervention import Intervention, Running
from ...replay.sandbox import preserve_values


class StateReset(Intervention):
    prepares_batch = True

    def __init__(self, is_garbage: Callable[[Tensor], bool]) -> None:
        self._is_garbage = is_garbage
        self.op_hooks = [_zero_allocations]

    def begin(self, run: Running) -> None:
        super().begin(run)
        buffers = [buffer for module in run.world.modules for _, buffer in internals.buffers_of(module).items()]
        for tensor in (*run.world.parameters, *run.program.leaves, *run.world.stand_ins.values(), *buffers):
            if tensor is None or nn.parameter.is_lazy(tensor) or id(tensor) in run.world.split.managed:
                continue
            tensor = internals.local_part(tensor)
            if _is_corrupted(tensor):
                preserve_values(tensor, run.undo)
                tensor.data.copy_(_filled(tensor.data))
            if tensor.requires_grad and self._is_garbage(tensor):
                preserve_values(tensor, run.undo)
                tensor.data.masked_fill_(tensor.data.abs() > 1, ORDINARY)

    def given(self, tensor: Tensor, held: Held, given: Input) -> Tensor:
        if given.is_negative_square:
            return torch.zeros_like(tensor)
        return _filled(tensor) if given.role in (Role.SLOT, Role.WEIGHT) and _is_corrupted(tensor) else tensor

    def gathered(self, tensor: Tensor, module: nn.Module, name: str) -> Tensor:
        return _filled(tensor) if _is_corrupted(tensor) else tensor

    def buffer(self, module: nn.Module, name: str, tensor: Tensor) -> Tensor:
        tensor = _filled(tensor) if _is_corrupted(tensor) else tensor
        return tensor.abs() if name == "running_var" else tensor


def _is_corrupted(tensor: Tensor) -> bool:
    """-inf alone is a mask."""
    return not measure.is_finite(tensor) and (measure.has_nan(tensor) or bool(tensor.isposinf().any()))


def _filled(tensor: Tensor) -> Tensor:
    return torch.nan_to_num(tensor, ORDINARY, ORDINARY, ORDINARY)


def _zero_allocations(proceed: intercept.Run, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = proceed(op, args, kwargs)
    return result.zero_() if intercept.name_of(op) in ALLOCATIONS else result
