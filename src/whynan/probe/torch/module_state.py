"""What a module tree held when it was called, apart from its weights."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from itertools import islice
from types import FunctionType
from typing import Any, Callable

from torch import Tensor, nn

from . import ambient, internals
from .arguments import Placeholder, rebuild

# nn.Module's own bookkeeping fills the first places of every instance's __dict__.
_BOOKKEEPING = len(vars(nn.Module()))
_PLAIN = frozenset({bool, int, float, str, type(None)})
# Larger buffers are masks and tables, which forward passes seldom write.
_LARGEST_BUFFER_COPIED = 1 << 18


class ModuleState:
    """Modules are held weakly: the tape must not keep alive a model that the script has deleted."""

    __slots__ = ("_states", "buffers", "generators", "has_parameters")

    def __init__(self, root: nn.Module, stand_in: Callable[[Tensor], Placeholder], copy_buffers: bool) -> None:
        self._states: list[tuple[weakref.ref[nn.Module], dict[str, Any]]] = []
        self.buffers: list[tuple[weakref.ref[nn.Module], str, Tensor]] = []
        self.generators: ambient.RandomState = []
        self.has_parameters = False
        modules, seen = [root], {id(root)}
        for module in modules:
            self._add(module, stand_in)
            for _, child in internals.children_of(module).items():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)
        if self.buffers and copy_buffers:
            copies = internals.copies_of([buffer for _, _, buffer in self.buffers])
            self.buffers = [(module, name, copy) for (module, name, _), copy in zip(self.buffers, copies)]

    def _add(self, module: nn.Module, stand_in: Callable[[Tensor], Placeholder]) -> None:
        reference, fields = weakref.ref(module), module.__dict__
        state = {"training": fields["training"]} if "training" in fields else {}
        for name, value in islice(fields.items(), _BOOKKEEPING, None):
            kind = type(value)
            # Lightning sends DDP's call to `training_step` by swapping `forward` for the length of that call.
            if kind in _PLAIN or (kind is FunctionType and name == "forward"):
                state[name] = value
            elif kind is Tensor:
                state[name] = stand_in(value)
            elif kind is tuple:
                if value and type(value[0]) is Tensor:  # a recurrent layer's hidden state
                    state[name] = tuple(stand_in(item) if type(item) is Tensor else item for item in value)
            elif ambient.is_generator_type(kind):
                self.generators += ambient.own_generator_state(value)
        self._states.append((reference, state))
        if not self.has_parameters:
            for _, parameter in internals.parameters_of(module).items():
                if parameter is not None:
                    self.has_parameters = True
                    ambient.meet(parameter.device)
        for name, buffer in internals.buffers_of(module).items():
            if type(buffer) is Tensor and buffer.numel() <= _LARGEST_BUFFER_COPIED and not buffer.requires_grad:
                self.buffers.append((reference, name, buffer))

    def modules(self) -> Iterator[nn.Module]:
        for reference, _ in self._states:
            module = reference()
            if module is not None:
                yield module

    def install(self, fill: Callable[[Any], Tensor], adapt: Callable[[nn.Module, str, Tensor], Tensor]) -> None:
        """Put the state back, inside a sandbox. `fill` raises LookupError for a tensor that is gone."""
        for reference, state in self._states:
            module = reference()
            for name, template in state.items() if module is not None else ():
                try:
                    module.__dict__[name] = rebuild(template, fill)
                except LookupError:
                    continue
        for reference, name, buffer in self.buffers:
            module = reference()
            if module is not None:
                internals.buffers_of(module)[name] = adapt(module, name, buffer.clone())
        ambient.set_random_state(self.generators)
