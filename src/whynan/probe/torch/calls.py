"""What the tape is made of: calls, and the ways in which a call's tensors are remembered."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core import copies
from ..core.sites import Where
from . import internals
from .ambient import Autocast, RandomState
from .arguments import Placeholder

if TYPE_CHECKING:
    from .module_state import ModuleState

# Slots that are no index into a call's results: the tensor that it wrote in place, and what that is a view of.
WRITTEN, BASE_OF_WRITTEN = -1, -2
# How the name of a call to a compiled function begins.
COMPILED = "compiled "
FUNCTIONAL_CALL = "functional_call"
# The name of an entry for a scalar that was not finite when the script made a Python number of it.
NUMBER_TAKEN = "item"
_NO_NODES = range(0)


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

    __slots__ = ("_memory", "_reserved", "identity", "is_copy", "is_gone", "received", "tensor", "untraced", "version")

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

    def copy_if_within(self, byte_limit: int) -> int:
        """Returns the bytes spent."""
        tensor = self.tensor
        if type(tensor) is not Tensor or tensor.requires_grad or (size := size_in_bytes(tensor)) > byte_limit:
            return 0
        if not copies.has_room(size):
            return 0
        self._memory = self.memory
        self.tensor, self.is_copy = tensor.clone(), True
        copies.count(self.tensor, size)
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
    # Set for a call in the ring: the bytes that it alone keeps alive, and those of each memory that it may share.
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


def size_in_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
