"""What a module tree held when it was called, apart from its weights."""

from __future__ import annotations

import weakref
from collections import defaultdict
from itertools import islice
from types import FunctionType
from typing import Any, Callable

from torch import Tensor, nn

from . import ambient, compat, internals
from .arguments import Placeholder, rebuild

# nn.Module's own bookkeeping fills the first places of every instance's __dict__.
_BOOKKEEPING = len(vars(nn.Module()))
_PLAIN = frozenset({bool, int, float, str, type(None)})
# Larger buffers are masks and tables, which forward passes seldom write.
_LARGEST_BUFFER_COPIED = 1 << 18


class ModuleState:
    """Modules are held weakly: the tape must not keep alive a model that the script has deleted."""

    __slots__ = ("_modules", "_states", "buffers", "generators", "has_parameters")

    def __init__(self, root: nn.Module, stand_in: Callable[[Tensor], Placeholder], copy_buffers: bool) -> None:
        modules = _tree_of(root)
        self._modules = list(map(weakref.ref, modules))
        self.generators: ambient.RandomState = []
        self._states = self._attributes(modules, stand_in)
        self.buffers: list[tuple[weakref.ref[nn.Module], str, Tensor]] = [
            (reference, name, buffer)
            for reference, members in zip(self._modules, map(internals.buffers_of, modules))
            if members
            for name, buffer in members.items()
            if type(buffer) is Tensor and buffer.numel() <= _LARGEST_BUFFER_COPIED and not buffer.requires_grad
        ]
        if self.buffers and copy_buffers:
            self._copy_buffers()
        self.has_parameters = _meets_parameters(modules)

    def _attributes(self, modules: list[nn.Module], stand_in: Callable[[Tensor], Placeholder]) -> list[dict[str, Any]]:
        states = []
        for fields in map(vars, modules):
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
                    state[name] = stand_in(value)
                elif kind is tuple:
                    if value and type(value[0]) is Tensor:  # a recurrent layer's hidden state
                        state[name] = tuple(stand_in(item) if type(item) is Tensor else item for item in value)
                elif kind.__name__ in ambient.GENERATOR_NAMES:
                    self.generators += ambient.own_generator_state(value)
        return states

    def _copy_buffers(self) -> None:
        by_dtype = defaultdict(list)
        for entry in self.buffers:
            by_dtype[entry[2].dtype].append(entry)
        self.buffers = []
        for entries in by_dtype.values():
            modules, names, tensors = zip(*entries)
            self.buffers += zip(modules, names, compat.copies_of(list(tensors)))

    def modules(self) -> list[nn.Module]:
        return [module for reference in self._modules if (module := reference()) is not None]

    def install(self, fill: Callable[[Any], Tensor], adapt: Callable[[nn.Module, str, Tensor], Tensor]) -> None:
        """Put the state back, inside a sandbox. `fill` raises LookupError for a tensor that is gone."""
        for reference, state in zip(self._modules, self._states):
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


def _tree_of(root: nn.Module) -> list[nn.Module]:
    modules, seen = [root], {id(root), id(None)}
    for children in map(internals.children_of, modules):
        for _, child in children.items() if children else ():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def _meets_parameters(modules: list[nn.Module]) -> bool:
    for members in map(internals.parameters_of, modules):
        for parameter in members.values():
            if parameter is not None:
                ambient.meet(parameter.device)
                return True
    return False
