"""Record a step: each outermost module call as one entry, and the calls between modules one by one.

Entries hang on the autograd nodes that they made, hold no activations, and are emptied once the step is checked.
"""

from __future__ import annotations

import itertools
import random
import weakref
from dataclasses import dataclass, field
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor, nn

from ...core.base.locations import Where
from ...core.record import copy_budget
from ..base import internals
from .calls import Args, CallDispatcher, Function, Kwargs, is_random, mapped, tensors_in, writes_in_place

_TAG = "whynan"
_MOST_BYTES_COPIED = 32 << 20
_INSPECTIONS = frozenset({"item", "isnan", "isinf", "isfinite", "__float__"})
_SIMPLE = frozenset({bool, int, float, str, type(None), Tensor})


class RandomState:
    def __init__(self) -> None:
        self._host = torch.get_rng_state(), random.getstate(), np.random.get_state()
        self._card = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._on_card = None if self._card is None else torch.cuda.get_rng_state(self._card)

    def restore(self) -> None:
        torch.set_rng_state(self._host[0])
        random.setstate(self._host[1])
        np.random.set_state(self._host[2])
        if self._card is not None and self._on_card is not None:
            torch.cuda.set_rng_state(self._on_card, self._card)


class Held:
    """A tensor that no entry made. If it is not copied, its version shows a later write."""

    def __init__(self, tensor: Tensor, is_computed: bool, wants_copy: bool) -> None:
        self.is_computed = is_computed
        self.left_graph = tensor.grad_fn is not None
        self.tensor = tensor.detach() if self.left_graph else tensor
        if wants_copy and not self.tensor.requires_grad:
            size = tensor.numel() * tensor.element_size()
            if size <= _MOST_BYTES_COPIED and copy_budget.has_room(size):
                self.tensor = self.tensor.clone()
                copy_budget.count(self.tensor, size)
        self.version = internals.version_of(self.tensor)


@dataclass(eq=False)
class Link:
    call: Call
    slot: int


class ModuleState:
    """What a forward pass may change, as it was before."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.fields = {
            name: value.detach() if type(value) is Tensor and value.grad_fn is not None else value
            for name, value in vars(module).items()
            if type(value) in _SIMPLE
        }
        # Running statistics do not affect a training step, and most buffers are of that kind.
        buffers = () if internals.tracks_batch_statistics(module) else internals.buffers_of(module).items()
        self.buffers = {name: Held(value, False, True).tensor for name, value in buffers if type(value) is Tensor}


@dataclass(eq=False)
class Call:
    func: Function
    name: str
    order: int
    where: Where
    autocast: list[Any]
    # The arguments, with a `Link` or a `Held` for each tensor. None once it is forgotten.
    template: Any = None
    links: list[Link] = field(default_factory=list)
    held: list[Held] = field(default_factory=list)
    modules: list[ModuleState] = field(default_factory=list)
    random_state: RandomState | None = None

    @property
    def place(self) -> tuple[int, int] | None:
        position = self.where.user or self.where.inner
        return position and (id(position[0]), position[1])

    def forget(self) -> None:
        self.template, self.links, self.held, self.modules, self.random_state = None, [], [], [], None


class Step:
    """The calls that some tensors depend on, in order."""

    def __init__(self, roots: list[Tensor], seeds: list[Any]) -> None:
        self.goals, self.seeds = [_link_to(root) for root in roots], seeds
        found, unvisited = set(), [goal.call for goal in self.goals if goal]
        while unvisited:
            call = unvisited.pop()
            if call not in found:
                found.add(call)
                unvisited += [link.call for link in call.links]
        self.calls = sorted(found, key=lambda call: call.order)
        self.modules = list({id(s.module): s.module for call in self.calls for s in call.modules}.values())
        held = [each for call in self.calls for each in call.held]
        leaves = [weight for module in self.modules for _, weight in internals.parameters_of(module).items()]
        leaves += [each.tensor for each in held]
        if not all(self.goals) or any(each.left_graph for each in held):
            leaves += internals.leaves_behind(roots)
        self.leaves = list({id(t): t for t in leaves if t is not None and t.requires_grad and t.is_leaf}.values())
        # By id, copies of the weights that may be overwritten before the step is replayed.
        self.weights_then: dict[int, Tensor] = {}


def _link_to(tensor: Tensor) -> Link | None:
    node: Any = tensor.grad_fn
    link: Link | None = None if node is None else node.metadata.get(_TAG, {}).get(tensor.output_nr)
    return link


class Tape:
    def __init__(
        self, on_failure: Callable[[BaseException], None], on_inspection: Callable[[Tensor, Call], None]
    ) -> None:
        """`on_inspection` hears of each scalar of the graph that the script looks at before its backward pass."""
        self.dispatcher, self.on = CallDispatcher(self), False
        # Where the script last wrote to a weight.
        self.last_update = Where()
        self._on_failure, self._on_inspection = on_failure, on_inspection
        self._orders = itertools.count()
        # Tensors outside the graph that depend on weights. A NaN in one of them is not the data's.
        self._computed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def op(self, func: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
        return self._record(func, name, args, kwargs, None)

    def module(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        return self._record(func, type(args[0]).__name__, args, kwargs, args[0])

    def _record(self, func: Function, name: str, args: Args, kwargs: Kwargs, module: nn.Module | None) -> Any:
        self.dispatcher.listener = None
        try:
            opened = self._guarded(self._open, func, name, args, kwargs, module)
            result = func(*args, **kwargs)
            if opened is not None:
                self._guarded(self._close, *opened, name, args, result)
            return result
        finally:
            self.dispatcher.listener = self

    def _guarded(self, action: Function, *args: Any) -> Any:
        try:
            return action(*args) if self.on else None
        except Exception as error:
            self.on = False
            self._on_failure(error)
            return None

    def _is_computed(self, tensor: Tensor) -> bool:
        return tensor.requires_grad or id(tensor) in self._computed

    def _open(
        self, func: Function, name: str, args: Args, kwargs: Kwargs, module: nn.Module | None
    ) -> tuple[Call | None, bool] | None:
        """The entry, if the call can join the graph, and whether its results depend on weights."""
        operands = tensors_in((args[:1] if name.endswith("_as") else args, kwargs))
        is_on_weight = bool(operands) and operands[0].requires_grad and operands[0].is_leaf
        if is_on_weight and writes_in_place(name) and name != "requires_grad_":
            self.last_update = internals.where_called()
        link = _link_to(operands[0]) if name in _INSPECTIONS and operands else None
        if link is not None and link.call.template is not None and operands[0].numel() == 1:
            self._on_inspection(operands[0], link.call)
        is_computed = any(map(self._is_computed, operands))
        if module is not None:
            is_computed = is_computed or next(module.parameters(), None) is not None
        joins_graph = module is not None or any(operand.requires_grad for operand in operands)
        if not (joins_graph and torch.is_grad_enabled()) or internals.is_being_compiled():
            return (None, True) if is_computed else None
        call = Call(func, name, next(self._orders), internals.where_called(), internals.autocast_now())

        def stand_in(tensor: Tensor) -> Link | Held:
            link = _link_to(tensor)
            if link is not None:
                call.links.append(link)
                return link
            wants_copy = module is not None or (writes_in_place(name) and tensor is operands[0])
            call.held.append(Held(tensor, self._is_computed(tensor), wants_copy))
            return call.held[-1]

        call.template = mapped((args, kwargs), stand_in)
        if module is not None:
            call.modules = [ModuleState(part) for part in module.modules()]
        if module is not None or name[0].isupper() or is_random(name):
            call.random_state = RandomState()
        return call, is_computed

    def _close(self, call: Call | None, is_computed: bool, name: str, args: Args, result: Any) -> None:
        for slot, tensor in enumerate(results_of(name, args, result)):
            if name == "broadcast_tensors":  # the loss functions pass their targets through it
                is_computed = self._is_computed(tensors_in(args)[slot])
            node: Any = tensor.grad_fn
            if node is not None and call is not None:
                node.metadata.setdefault(_TAG, {})[tensor.output_nr] = Link(call, slot)
            elif is_computed and not tensor.requires_grad:
                self._computed[id(tensor)] = tensor


def results_of(name: str, args: Args, result: Any) -> list[Tensor]:
    """A write through a view changes its base too."""
    if args and isinstance(args[0], Tensor) and writes_in_place(name):
        return [args[0], internals.base_of(args[0])]
    return tensors_in(result)
