"""Experiments on precision: the same step, with some or all of it in another dtype."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from ....core.base.errors import NotRun
from ....core.base.locations import site_of
from ....core.heal.remedy import Remedy
from ....core.replay.changes import SwapDtype, Upcast
from ....core.trace.graph import Input
from ...base import internals, measure
from ...base.arguments import tensors_in
from ...record.calls import Held
from ...replay import low_memory
from ...replay.casting import Casting, narrower_than
from ...replay.intervention import Intervention, Running
from ...replay.random_draws import Draws


class Precision(Intervention, Casting):
    prepares_batch = True

    def __init__(self, change: Upcast | SwapDtype | Remedy, draws: Draws) -> None:
        if isinstance(change, SwapDtype):
            Casting.__init__(self, getattr(torch, change.new), [getattr(torch, change.old)], everywhere=True)
        else:
            target, place = (
                getattr(torch, str(change.dtype)),
                change.site if isinstance(change, Upcast) else change.file,
            )
            Casting.__init__(self, target, narrower_than(target), everywhere=not (change.modules or place))
        self.function_mode = self
        self._change = change
        self.op_hooks = [draws.reuse()]
        self._stand_ins: dict[int, Tensor] = {}
        self._replaced_leaves: list[Tensor] = []

    def begin(self, run: Running) -> None:
        super().begin(run)
        # This object is in a cycle, and the collector does not know how much memory hangs on it.
        run.undo.callback(self._stand_ins.clear)

    def given(self, tensor: Tensor, held: Held, given: Input) -> Tensor:
        narrow = tensor.dtype
        is_widened_draw = self._widens and held in self.run.program.uniform_draws and self._in_scope_of_call()
        if not (self._everywhere or is_widened_draw) or tensor.requires_grad:
            return tensor
        tensor = self._convert(tensor)
        return Draws.lift_zeros(tensor, narrow) if is_widened_draw else tensor

    def buffer(self, module: nn.Module, name: str, tensor: Tensor) -> Tensor:
        return self._convert(tensor) if self._everywhere else tensor

    def gathered(self, tensor: Tensor, module: nn.Module, name: str) -> Tensor:
        return self._convert(tensor) if self._everywhere else tensor

    def stand_in(self, leaf: Tensor) -> Tensor:
        return self._stand_ins.get(id(leaf), leaf)

    def _convert(self, value: Any) -> Any:
        is_weight = (
            isinstance(value, Tensor) and value.dtype in self._replaced and value.is_leaf and value.requires_grad
        )
        if self._everywhere and is_weight:
            # A cast would narrow the gradient again on its way back.
            if id(value) not in self._stand_ins:
                self._replace(value, self._placed(value.detach()).to(self._target).requires_grad_())
            return self._stand_ins[id(value)]
        return super()._convert(value)

    def _before_write(self, written: Tensor, operands: Any) -> None:
        if not (self._everywhere and self._widens and written.dtype in self._replaced):
            return
        wide = (each.detach() for each in tensors_in(operands) if each.dtype is self._target)
        if any(measure.is_finite(each) and not measure.is_finite(each.to(written.dtype)) for each in wide):
            raise NotRun(f"a wide value overflows a {written.dtype} tensor that cannot be converted")

    def _replace(self, leaf: Tensor, stand_in: Tensor) -> None:
        for hook in internals.gradient_hooks(leaf):  # one may make the NaN, or clear it
            stand_in.register_hook(hook)
        self._stand_ins[id(leaf)] = stand_in
        self._replaced_leaves.append(leaf)  # so that its id stays its own

    def _in_scope_of_call(self) -> bool:
        change = self._change
        is_whole = change.whole_function if isinstance(change, Upcast) else not getattr(change, "source", None)
        return self._everywhere or (is_whole and self._in_scope())

    def _in_scope(self) -> bool:
        change = self._change
        if self._everywhere or isinstance(change, SwapDtype):
            return True
        where, modules = self.run.locate()
        if change.modules:
            return any(fnmatchcase(path, change.modules) for path in modules)
        site = site_of((where.or_else(self.run.call.where) if self.run.call else where).inner)
        if isinstance(change, Remedy):
            return change.covers(site)
        if site is None or change.site is None or site.file != change.site.file:
            return False
        return site.function == change.site.function if change.whole_function else site.line == change.site.line


class LowMemory(Precision):
    """The whole step in a wider dtype, without a wide copy of the whole model."""

    def __init__(self, change: Upcast, draws: Draws, forward_only: bool) -> None:
        super().__init__(change, draws)
        self.forward_only = forward_only
        self._copies = low_memory.PassingCopies(self._target, self._placed)

    def begin(self, run: Running) -> None:
        super().begin(run)
        run.undo.enter_context(low_memory.no_saved_activations() if self.forward_only else self._copies.unsaved())

    def _convert(self, value: Any) -> Any:
        if not (isinstance(value, nn.Parameter) and value.dtype in self._replaced and low_memory.is_large(value)):
            return super()._convert(value)
        if value.requires_grad and id(value) not in self._stand_ins:
            self._replace(value, self._copies.collector_for(value))
        return self._copies.copy(value, self._stand_ins.get(id(value)))
