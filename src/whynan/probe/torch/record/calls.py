"""What the tape is made of: calls, and the ways in which a call's tensors are remembered."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress, islice
from types import FunctionType
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from ...core.base.locations import Where
from ...core.record import copy_budget
from ..base import compat, global_state, internals
from ..base.arguments import Placeholder, rebuild
from ..base.global_state import Autocast, RandomState
from .batch_marks import Source

# Slots that are no index into a call's results: the tensor that it wrote in place, and what that is a view of.
WRITTEN, BASE_OF_WRITTEN = -1, -2
FUNCTIONAL_CALL = "functional_call"
# The name of an entry for a scalar that was not finite when the script made a Python number of it.
NUMBER_TAKEN = "item"
_NO_NODES = range(0)
# nn.Module's own bookkeeping fills the first places of every instance's __dict__.
_BOOKKEEPING = len(vars(nn.Module()))
_PLAIN = frozenset({bool, int, float, str, type(None)})
# Larger buffers are masks and tables, which forward passes seldom write.
_LARGEST_BUFFER_COPIED = 1 << 18
_WEIGHT_NAMES = "weight", "bias"


class Escaped(NamedTuple):
    """A tensor that left a module by a side door, such as an attribute or a hook, named by its autograd node."""

    node_offset: int
    node_name: str
    output: int
    shape: tuple[int, ...]


class Link(Placeholder):
    """A tensor of the autograd graph, named by the call that made it. It keeps no activation alive."""

    __slots__ = ("_call", "slot", "view")

    def __init__(self, call: Any, slot: int | Escaped, view: tuple[Any, ...] | None = None) -> None:
        self._call, self.slot, self.view = call, slot, view

    @property
    def call(self) -> Call | None:
        call: Call | None = self._call() if type(self._call) is weakref.ref else self._call
        return call if call is not None and call.template is not None else None

    def weaken(self) -> None:
        if type(self._call) is Call:
            self._call = weakref.ref(self._call)


class Held(Placeholder):
    """A tensor from outside the autograd graph, or one of its leaves."""

    __slots__ = (
        "_memory",
        "_reserved",
        "identity",
        "is_copy",
        "is_gone",
        "received",
        "source",
        "tensor",
        "untraced",
        "version",
    )

    def __init__(self, tensor: Tensor, untraced: bool = False) -> None:
        self.tensor = tensor
        self.identity = id(tensor)
        self.version = internals.version_of(tensor)
        self.is_copy = self.is_gone = False
        # The number of the original's memory, once `tensor` is something else.
        self._memory: int | None = None
        # It belongs to the graph, but no recorded call made it.
        self.untraced = untraced
        # A collective wrote it, so it holds other ranks' values.
        self.received = False
        self.source: Source | None = None

    def copy_if_within(self, byte_limit: int) -> int:
        """Returns the bytes spent."""
        tensor = self.tensor
        if type(tensor) is not Tensor or tensor.requires_grad or (size := size_in_bytes(tensor)) > byte_limit:
            return 0
        if not copy_budget.has_room(size):
            return 0
        self._memory = self.memory
        self.tensor, self.is_copy = tensor.clone(), True
        copy_budget.count(self.tensor, size)
        return size

    def let_go(self) -> None:
        """Its `id` may now pass to another tensor. The number of its memory cannot, while that is held weakly."""
        self._memory, self._reserved = self.memory, internals.storage_of(self.tensor)
        self.tensor, self.is_gone = torch.empty(0, device="cpu"), True

    @staticmethod
    def gone() -> Held:
        held = Held(torch.empty(0, device="cpu"))
        held.is_gone = True
        return held

    @property
    def memory(self) -> int:
        return self._memory or internals.memory_of(self.tensor)[0]

    def is_read_as(self, later: Held) -> bool:
        """Whether this result is the tensor that a later call took."""
        if self.identity != later.identity:
            return False
        return not self.is_gone or (self._reserved is not None and self.memory == later.memory)

    def stand_for(self, tensor: Tensor) -> None:
        """It has the values that are held here, so whatever made it made them."""
        self.identity, self.version, self.is_copy = id(tensor), internals.version_of(tensor), True
        self._memory = internals.memory_of(tensor)[0]

    @property
    def is_stale(self) -> bool:
        return self.is_gone or (not self.is_copy and internals.version_of(self.tensor) != self.version)


class Call:
    """One outermost call. An opaque one is a module, an autograd Function or compiled code."""

    __slots__ = (
        "__weakref__", "autocast", "backward_passes", "default_device", "failure", "func", "grad_enabled", "held",
        "in_graph", "links", "may_hold_strangers", "memories", "modules", "name", "nodes", "opaque", "order", "outputs",
        "random_state", "results", "scalar", "size", "template", "where", "writes",
    )  # fmt: skip
    # Set for a call in the window: the bytes that it alone keeps alive, and those of each memory that it may share.
    size: int
    memories: dict[int, int]

    def __init__(self, func: Any, name: str, order: int, where: Where, grad_enabled: bool) -> None:
        self.func = func
        self.name = name
        self.order = order
        self.where = where
        self.grad_enabled = grad_enabled
        self.template: Any = None
        self.may_hold_strangers = False
        self.links: list[Link] = []
        self.held: list[Held] = []
        self.autocast: Autocast = ()
        self.default_device: torch.device | None = None
        self.random_state: RandomState = []
        self.modules: ModuleState | None = None
        self.opaque = False
        self.writes = False
        self.in_graph = True
        self.nodes = _NO_NODES
        self.backward_passes = 0
        self.failure: type[BaseException] | None = None
        # Kept only for calls outside the graph, by slot.
        self.results: dict[int, Held] = {}
        # Its result, if that is one number of the graph.
        self.scalar: Tensor | None = None
        self.outputs: dict[int, weakref.ref[Tensor]] | None = None

    @property
    def involves_a_model(self) -> bool:
        return bool(self.links) or (self.modules is not None and self.modules.has_parameters)

    def lent_weights(self) -> dict[Held, str]:
        """Those of its inputs that took the place of its module's weights and buffers, with their names."""
        lent = self.template[0][1] if self.name == FUNCTIONAL_CALL and self.template else None
        return {held: name for name, held in lent.items() if type(held) is Held} if type(lent) is dict else {}

    def weaken_model(self) -> None:
        """The tape must not keep alive a model that the script has deleted."""
        if self.modules is None or not self.modules.has_parameters:
            return
        self.modules.weaken()
        if not self.in_graph:  # else a backward pass may yet fill their gradients
            self.modules.parameters = []
        (module, *args), kwargs = self.template
        if isinstance(module, nn.Module):
            self.template = (weakref.ref(module), *args), kwargs

    def forget(self) -> None:
        """A script that sums its losses keeps every graph alive, and every call with it."""
        self.func = self.template = self.modules = self.scalar = None
        self.links, self.held, self.random_state = [], [], []


def with_ancestors(calls: Iterable[Call | None]) -> list[Call]:
    """These calls and all that they depend on, in the order in which they ran."""
    found: dict[int, Call] = {}
    unvisited = list(calls)
    while unvisited:
        call = unvisited.pop()
        if call is not None and call.order not in found:
            found[call.order] = call
            for link in call.links:
                unvisited.append(link.call)
    return [found[order] for order in sorted(found)]


def site_key(call: Call) -> Any:
    user, inner = call.where
    return user and (id(user[0]), user[1]), inner and (id(inner[0]), inner[1])


def modules_of(calls: Iterable[Call]) -> list[nn.Module]:
    """One that several calls share is listed for each."""
    return [module for call in calls if call.modules is not None for module in call.modules.modules()]


def roots_of(calls: Iterable[Call]) -> list[nn.Module]:
    return [root for call in calls if call.modules is not None for root in call.modules.modules()[:1]]


def size_in_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


class ModuleState:
    """What a module tree held when it was called, apart from its weights."""

    __slots__ = (
        "_computed", "_modules", "_references", "_states", "attributes", "buffers", "generators", "has_parameters",
        "links", "parameters",
    )  # fmt: skip

    def __init__(self, root: nn.Module, stand_in: Callable[[Tensor], Placeholder], copy_buffers: bool) -> None:
        self._modules: list[nn.Module] = [root]
        self._references: Sequence[weakref.ref[nn.Module]] = ()
        self._states: list[dict[str, Any]] = []
        self.buffers: list[tuple[weakref.ref[nn.Module], str, Tensor]] = []
        # The tensors in those states that no graph holds, such as the last call's attention map.
        self.attributes: list[Held] = []
        self.generators: global_state.RandomState = []
        # Each module's own table, and no copy: a lazy or sharded module changes it during the call.
        self.parameters: list[dict[str, Tensor | None]] = []
        self.has_parameters = False
        # Weights that the script has computed, as meta-learning and hypernetworks do. They are inputs of the call.
        self.links: list[Link] = []
        # Those of them that stand among a module's parameters, with its place in `_modules`.
        self._computed: tuple[tuple[int, str, Link], ...] = ()
        self._walk(stand_in)
        if self.buffers and copy_buffers:
            self._copy_buffers()

    def _walk(self, stand_in: Callable[[Tensor], Placeholder]) -> None:
        """One pass over the tree, since this runs before every step."""
        modules, states = self._modules, self._states
        seen = {id(modules[0]), id(None)}
        for module in modules:
            children, parameters, buffers = internals.members_of(module)
            for _, child in children.items() if children else ():
                if id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)
            self.parameters.append(parameters)
            if parameters:
                self.has_parameters = self.has_parameters or _meets_any(parameters.values())
                if Tensor in map(type, parameters.values()):
                    self._note_computed(len(states), parameters, stand_in)
            if buffers:
                self._note_buffers(module, buffers)
            fields = module.__dict__
            state = {"training": fields["training"]} if "training" in fields else {}
            states.append(state)
            if len(fields) <= _BOOKKEEPING:
                continue
            # From the end, since merely passing over the bookkeeping would fetch it all into the processor's cache.
            for name, value in islice(reversed(fields.items()), len(fields) - _BOOKKEEPING):
                kind = type(value)
                # Lightning sends DDP's call to `training_step` by swapping `forward` for the length of that call.
                if kind in _PLAIN or (kind is FunctionType and name == "forward"):
                    state[name] = value
                elif kind is Tensor:
                    state[name] = kept = self._keep(stand_in(value))
                    if _was_made_outside(kept) and name.startswith(_WEIGHT_NAMES):
                        self.links.append(kept)  # type: ignore[arg-type]
                elif kind is tuple:
                    if value and type(value[0]) is Tensor:  # a recurrent layer's hidden state
                        state[name] = tuple(self._keep(stand_in(t)) if type(t) is Tensor else t for t in value)
                elif kind.__name__ in global_state.GENERATOR_NAMES:
                    self.generators += global_state.own_generator_state(value)

    @property
    def is_training(self) -> bool:
        return bool(self._states[0].get("training", True))

    def __len__(self) -> int:
        return len(self._states)

    def _keep(self, placeholder: Placeholder) -> Placeholder:
        if type(placeholder) is Held:
            self.attributes.append(placeholder)
        return placeholder

    def _note_computed(self, place: int, parameters: dict[str, Any], stand_in: Callable[[Tensor], Any]) -> None:
        for name, weight in parameters.items():
            if type(weight) is Tensor and _was_made_outside(link := stand_in(weight)):
                self.links.append(link)
                self._computed += ((place, name, link),)

    def _note_buffers(self, module: nn.Module, buffers: dict[str, Any]) -> None:
        for name, buffer in buffers.items():
            is_small = type(buffer) is Tensor and buffer.numel() <= _LARGEST_BUFFER_COPIED
            if is_small and not (buffer.requires_grad or buffer.is_nested):
                self.buffers.append((weakref.ref(module), name, buffer))

    def _copy_buffers(self) -> None:
        by_dtype, bytes_left = defaultdict(list), copy_budget.bytes_left()
        found, self.buffers = self.buffers, []
        for entry in found:
            size = size_in_bytes(entry[2])
            counted = size if size > copy_budget.FREE_BYTES else 0
            if counted and counted > bytes_left:
                self.buffers.append(entry)
            else:
                bytes_left -= counted
                by_dtype[entry[2].dtype].append((*entry, counted))
        for entries in by_dtype.values():
            modules, names, tensors, sizes = zip(*entries)
            made = compat.copies_of(list(tensors))
            self.buffers += zip(modules, names, made)
            for copy, size in compress(zip(made, sizes), sizes):
                copy_budget.count(copy, size)

    def weaken(self) -> None:
        if self._modules:
            self._references, self._modules = list(map(weakref.ref, self._modules)), []

    def modules(self) -> list[nn.Module]:
        return self._modules or [module for reference in self._references if (module := reference()) is not None]

    def install(self, fill: Callable[[Any], Tensor], adapt: Callable[[nn.Module, str, Tensor], Tensor]) -> None:
        """Put the state back, inside a sandbox. `fill` raises LookupError for a tensor that is gone."""
        modules: Sequence[nn.Module | None] = [*self._modules, *(reference() for reference in self._references)]
        for module, state in zip(modules, self._states):
            for name, template in state.items() if module is not None else ():
                try:
                    module.__dict__[name] = rebuild(template, fill)
                except LookupError:
                    continue
        for place, name, link in self._computed:
            if (module := modules[place]) is not None:
                with contextlib.suppress(LookupError):
                    internals.parameters_of(module)[name] = fill(link)
        for reference, name, buffer in self.buffers:
            module = reference()
            if module is not None:
                internals.buffers_of(module)[name] = adapt(module, name, buffer.clone())
        global_state.set_random_state(self.generators)


def _was_made_outside(placeholder: Placeholder) -> bool:
    """What a module's own hook has left there, as weight normalisation does, is made anew at each call."""
    return type(placeholder) is Link and placeholder.call is not None and type(placeholder.slot) is not Escaped


def _meets_any(parameters: Iterable[Tensor | None]) -> bool:
    for parameter in parameters:
        if parameter is not None:
            if not parameter.is_cpu:
                global_state.meet(parameter.device)
            return True
    return False
