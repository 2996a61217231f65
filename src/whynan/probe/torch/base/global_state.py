"""State that a call reads without being handed it: autocast, the default device and the random generators."""

from __future__ import annotations

import contextlib
import hashlib
import os
import random
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, Callable, List, Tuple

import torch

from . import compat, internals

Autocast = Tuple[Tuple[str, torch.dtype], ...]
RandomState = List[Tuple[Callable[[Any], Any], Any]]

GENERATOR_NAMES = frozenset({"Generator", "Random", "RandomState"})
_MOST_OBJECTS_SEARCHED, _MOST_ITEMS_SEARCHED = 1000, 32

# The accelerators that the tape has met. Asking any other for its state could initialise it.
_accelerators: set[torch.device] = set()
_autocasts: dict[str, compat.AutocastSwitch] = {}
if hasattr(os, "register_at_fork"):  # CUDA raises at any use in the child of a process that has started it
    os.register_at_fork(after_in_child=_accelerators.clear)


def meet(device: torch.device) -> None:
    if device not in _accelerators and device.type not in ("cpu", "meta"):
        _accelerators.add(device)
        _follow_autocast(device.type)


def _follow_autocast(kind: str) -> None:
    switch = compat.autocast_switch(kind)
    if switch is not None:
        _autocasts[kind] = switch


_follow_autocast("cpu")


def autocast_now() -> Autocast:
    if not (_accelerators or internals.any_autocast_is_on()):
        return ()
    return tuple([(kind, switch.dtype()) for kind, switch in _autocasts.items() if switch.is_enabled()])


@contextlib.contextmanager
def autocast_as(wanted: Autocast) -> Iterator[None]:
    before = [(kind, switch, switch.is_enabled(), switch.dtype()) for kind, switch in _autocasts.items()]
    dtypes = dict(wanted)
    for kind, switch, _, dtype in before:
        switch.set_enabled(kind in dtypes)
        switch.set_dtype(dtypes.get(kind, dtype))
    try:
        yield
    finally:
        for _, switch, enabled, dtype in before:
            switch.set_enabled(enabled)
            switch.set_dtype(dtype)


def default_device_as(wanted: torch.device | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if wanted in (None, internals.default_device()) else wanted


def random_state_now() -> RandomState:
    state: RandomState = [
        (torch.set_rng_state, torch.default_generator.get_state()),
        (random.setstate, random.getstate()),
    ]
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is not None:
        state.append((numpy_random.set_state, numpy_random.get_state(legacy=False)))
    for device in _accelerators:
        backend = getattr(torch, device.type, None)
        if hasattr(backend, "get_rng_state"):
            state.append((partial(backend.set_rng_state, device=device), backend.get_rng_state(device)))  # type: ignore[union-attr]
    return state


def own_generator_state(value: Any) -> RandomState:
    """The state of a generator that the user made, of PyTorch, Python or NumPy; else nothing."""
    if isinstance(value, torch.Generator):
        return [(value.set_state, value.get_state())]
    if type(value) is random.Random:
        return [(value.setstate, value.getstate())]
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is not None and type(value) is numpy_random.RandomState:
        return [(value.set_state, value.get_state(legacy=False))]
    if numpy_random is not None and type(value) is numpy_random.Generator:
        return [(partial(setattr, value.bit_generator, "state"), value.bit_generator.state)]
    return []


def generators_near(owners: Iterable[Any]) -> list[Any]:
    """Those among these objects' attributes, however nested, and among the globals of their classes' modules."""
    searched, kinds = list(owners), set()
    for owner in islice(searched, _MOST_OBJECTS_SEARCHED):
        kind = type(owner)
        if kind in (list, tuple, dict):
            searched += islice(owner.values() if kind is dict else owner, _MOST_ITEMS_SEARCHED)
        elif kind.__dictoffset__ and not issubclass(kind, (torch.Tensor, ModuleType, type)):
            searched += vars(owner).values()
            kinds.add(owner if kind is FunctionType else kind)
    modules = {sys.modules.get(kind.__module__) for kind in kinds}
    for space in (*kinds, *modules):
        searched += getattr(space, "__dict__", {}).values()
    return list({id(each): each for each in searched if type(each).__name__ in GENERATOR_NAMES}.values())


def set_random_state(state: RandomState) -> None:
    for setter, value in state:
        setter(value)


def accelerators_met() -> set[torch.device]:
    return _accelerators


def random_mark() -> str:
    return hashlib.sha256(bytes(torch.get_rng_state().tolist())).hexdigest()[:16]
