"""What a module tree held when it was called, apart from its weights."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress, islice
from types import FunctionType
from typing import Any, Callable

from torch import Tensor, nn

from ..core import copies
from . import ambient, compat, internals
from .arguments import Placeholder, rebuild
from .calls import Escaped, Held, Link, size_in_bytes

# nn.Module's own bookkeeping fills the first places of every instance's __dict__.
_BOOKKEEPING = len(vars(nn.Module()))
_PLAIN = frozenset({bool, int, float, str, type(None)})
# Larger buffers are masks and tables, which forward passes seldom write.
_LARGEST_BUFFER_COPIED = 1 << 18
_WEIGHT_NAMES = "weight", "bias"


class ModuleState:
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
        self.generators: ambient.RandomState = []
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
                elif kind.__name__ in ambient.GENERATOR_NAMES:
                    self.generators += ambient.own_generator_state(value)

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
        by_dtype, bytes_left = defaultdict(list), copies.bytes_left()
        found, self.buffers = self.buffers, []
        for entry in found:
            size = size_in_bytes(entry[2])
            counted = size if size > copies.FREE_BYTES else 0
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
                copies.count(copy, size)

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
        ambient.set_random_state(self.generators)


def _was_made_outside(placeholder: Placeholder) -> bool:
    """What a module's own hook has left there, as weight normalisation does, is made anew at each call."""
    return type(placeholder) is Link and placeholder.call is not None and type(placeholder.slot) is not Escaped


def _meets_any(parameters: Iterable[Tensor | None]) -> bool:
    for parameter in parameters:
        if parameter is not None:
            if not parameter.is_cpu:
                ambient.meet(parameter.device)
            return True
    return False
