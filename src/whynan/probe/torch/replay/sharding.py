"""Replay a model that is split among ranks, without its engine, whose state no experiment may disturb.

A weight is gathered when the step reads it, and again when the backward pass does, so few are whole at a time.
"""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from ...core.base.errors import NotRun
from ..base import compat, distributed_internals, engines, internals, measure
from ..record.calls import Call, roots_of
from .other_ranks import OtherRanks

Adapt = Callable[[Tensor, nn.Module, str], Tensor]


def is_foreign_engine(module: nn.Module) -> bool:
    return engines.is_a(module, engines.FSDP1) or engines.is_a(module, engines.DEEPSPEED)


def deepspeed_engine(calls: Iterable[Call]) -> Any:
    """The engine that these calls went through, or None."""
    if "deepspeed" not in sys.modules:
        return None
    return next((root for root in roots_of(calls) if engines.is_a(root, engines.DEEPSPEED)), None)


def splits_weights(root: nn.Module) -> bool:
    """Each rank then holds only a part of them."""
    is_wrapped = any(engines.is_a(module, engines.FSDP1) for module in root.modules())
    return is_wrapped or any(map(distributed_internals.is_split, root.parameters()))


class _LentWeights(dict):  # type: ignore[type-arg]
    """A module's table of parameters. Its values only have the weights' shapes; asking by name gathers one."""

    gatherers: dict[str, Callable[[], Tensor]]

    def __getitem__(self, name: str) -> Any:
        return self.gatherers[name]() if name in self.gatherers else super().__getitem__(name)


class _Gathered(NamedTuple):
    place: int
    casts: tuple[torch.dtype, ...] = ()


class _Saved(NamedTuple):
    gathered: _Gathered
    view: tuple[Any, ...]
    layout: Any


class SplitModel:
    def __init__(self, called: list[nn.Module], everything: list[nn.Module]) -> None:
        """`called` are the step's own modules, which are those of the other ranks too."""
        self._called, self._everything = called, everything
        self._shards = engines.shards_in(called)
        own = {(id(module), name) for shard in self._shards for module, name in shard.places}
        self._strangers = [
            shard for shard in engines.shards_in(everything) if (id(shard.places[0][0]), shard.places[0][1]) not in own
        ]
        self.others = OtherRanks(self._shards, engines.partners_in(called, self._shards))
        tables = {id(m): m for shard in (*self._shards, *self._strangers) for m, _ in shard.places}
        managed = {(id(m), name) for shard in (*self._shards, *self._strangers) for m, name in shard.places}
        # The engines' own tensors, by id. A replay leaves them alone.
        self.managed = {
            id(weight)
            for module in tables.values()
            for name, weight in internals.parameters_of(module).items()
            if (id(module), name) in managed
        } | set(map(id, engines.flat_weights(everything)))
        self.is_split = bool(self._shards or self.others.partners)
        self.is_in_use = bool(self.managed or self.others.partners) or any(map(is_foreign_engine, everything))
        self.bad_gradients: list[Tensor] = []
        self._adapt: Adapt = lambda tensor, module, name: tensor
        self._gathered: dict[Any, _Gathered] = {}
        self._empty: set[Any] = set()
        self._latest: deque[tuple[int, Tensor]] = deque(maxlen=1)

    def check_replayable(self) -> None:
        engines.check_replayable(self._called)
        self.others.check_reach()

    def stand_in(self, undo: contextlib.ExitStack) -> None:
        """Inside a sandbox, which puts the modules' attributes back."""
        for module in self._everything:
            engines.bypass(module)
        for at, shard in enumerate((*self._shards, *self._strangers)):
            shape = shard.layout.shape if shard.layout else shard.shape
            empty = torch.zeros((), dtype=shard.dtype, device=shard.device).expand(shape)
            self._empty.add(internals.storage_of(empty))
            for module, name in shard.places:
                table = internals.parameters_of(module)
                if type(table) is not _LentWeights:
                    table = _LentWeights((key, each) for key, each in table.items() if key != "_flat_param")
                    table.gatherers, vars(module)["_parameters"] = {}, table
                table[name] = nn.Parameter(empty, shard.requires_grad)
                table.gatherers[name] = partial(self._lend, at)
        self.uncover()
        undo.callback(self._release)

    def uncover(self) -> None:
        """FSDP1 leaves views of freed memory among a module's attributes."""
        for module, name in (place for shard in (*self._shards, *self._strangers) for place in shard.places):
            vars(module).pop(name, None)

    def begin(self, adapt: Adapt, undo: contextlib.ExitStack) -> None:
        self._adapt, self.bad_gradients = adapt, []
        if self._shards:
            undo.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack))

    def _release(self) -> None:
        self._adapt, self.bad_gradients = lambda tensor, module, name: tensor, []
        self._gathered.clear()
        self._empty.clear()
        self._latest.clear()

    def _gather(self, at: int) -> Tensor:
        if at >= len(self._shards):
            raise NotRun("the step reads a second sharded model")
        with torch.no_grad(), compat.no_autocast():
            return self._adapt(self.others.gather(at), *self._shards[at].places[0])

    def _lend(self, at: int) -> Tensor:
        if self._latest and self._latest[0][0] == at:
            return self._latest[0][1]
        self._latest.clear()
        with internals.no_modes(), torch.enable_grad():
            weight, shard = self._gather(at), self._shards[at]
            self._gathered[internals.storage_of(weight)] = _Gathered(at)
            if shard.requires_grad:
                # A leaf would stay in memory for as long as its graph. Adding -0.0 changes no number.
                collector = weight.new_full((), -0.0).expand(weight.shape).requires_grad_()
                collector.register_post_accumulate_grad_hook(self._check_gradient)
                weight.add_(collector)
            weight = engines.laid_out(weight, shard.layout) if shard.layout else weight
        self._latest.append((at, weight))
        return weight

    def _check_gradient(self, collector: Tensor) -> None:
        gradient, collector.grad = collector.grad, None
        with internals.no_modes():
            if gradient is not None and not self.bad_gradients and not measure.is_finite(gradient):
                self.bad_gradients.append(gradient)

    def _pack(self, tensor: Tensor) -> Any:
        with internals.no_modes():
            local = internals.local_part(tensor)
            gathered = self._gathered.get(internals.storage_of(local))
            if gathered is None:
                return tensor.detach()
            return _Saved(gathered, (local.shape, local.stride(), local.storage_offset()), engines.layout_of(tensor))

    def _unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        self._latest.clear()
        with internals.no_modes(), torch.no_grad():
            weight = self._gather(packed.gathered.place)
            for dtype in packed.gathered.casts:
                weight = weight.to(dtype)
            weight = weight.as_strided(*packed.view)
            return engines.laid_out(weight, packed.layout) if packed.layout else weight

    def run_op(self, proceed: Callable[..., Any], op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The innermost of a replay's hooks."""
        if op.namespace == engines.FUNCTIONAL_COLLECTIVES:
            return self.others.exchange(op, args, kwargs)
        result = proceed(op, args, kwargs)
        if op is torch.ops.aten._to_copy.default and (gathered := self._gathered.get(internals.storage_of(args[0]))):
            is_cast = args[0].shape == self._shards[gathered.place].shape and args[0].device == result.device
            if is_cast and args[0].is_contiguous() and result.is_contiguous():
                self._gathered[internals.storage_of(result)] = gathered._replace(casts=(*gathered.casts, result.dtype))
        return result

    def check_operands(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            memory = internals.storage_of(tensor)
            if memory in self._empty or (memory and tensor.numel() and not tensor.untyped_storage().nbytes()):
                raise NotRun("the step reads a sharded weight other than through its module")
