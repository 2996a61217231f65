"""One call of a training function, and how much of it may be kept for a replay."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, Callable

import jax
import jax.numpy as jnp

from ...core.base import free_space
from ...core.base.errors import NotRun
from ...core.base.locations import Where
from ...core.stop.rescue import EMERGENCY_SHARE
from ..base import devices
from .layout import Arguments, Layout
from .variables import Variables

# A second copy of this much costs no job its memory.
SMALL_BYTES = 32 << 20
# Of batches and frozen weights, which the script itself holds until its next step.
_MOST_BYTES_HELD = 256 << 20
# A replay holds the arguments, the gradients and the results on the host, and tries them in float64.
_COPIES_IN_A_REPLAY = 6


def size_of(arrays: Iterable[Any]) -> int:
    return sum(each.size * each.dtype.itemsize for each in arrays)


def may_be_copied(arguments: Arguments, is_healing: bool) -> bool:
    """Healing takes a step back, so it gets a copy of a large state too where there is plenty of room."""
    size = size_of(arguments.on_devices)
    if size <= SMALL_BYTES or not is_healing:
        return size <= SMALL_BYTES
    return size <= EMERGENCY_SHARE * min(free_space.free_memory(), devices.free_memory())


class Plan:
    """What is decided once for all calls with arguments of the same shapes."""

    def __init__(self, layout: Layout, variables: Variables, donated: list[int] | None, arrays: list[Any]) -> None:
        """`donated` has the positions of the arrays that the call consumes. None: it is made to donate nothing."""
        self.layout, self.variables, self.donated = layout, variables, donated
        state, donated = variables.keys, donated or []
        groups = (donated, [at for at in donated if at not in state])
        self.copied: list[int] = next(
            (each for each in groups if size_of(arrays[at] for at in each) <= SMALL_BYTES), []
        )
        held = set(range(len(arrays))).difference(donated)
        self.has_large_state = size_of(arrays[at] for at in state) > SMALL_BYTES
        holds_state = size_of(arrays[at] for at in held if at in state) > SMALL_BYTES
        # Holding the arguments until the next step would keep memory that the script has given up.
        self.is_heavy = holds_state or size_of(arrays[at] for at in held) > _MOST_BYTES_HELD

    @property
    def loses_arguments(self) -> bool:
        return len(self.donated or ()) > len(self.copied)


class Call:
    def __init__(self, function: Any, arguments: Arguments, plan: Plan, where: Where) -> None:
        """`function` donates nothing."""
        self.function, self.arguments, self.plan, self.where = function, arguments, plan, where
        self.layout, self.variables = plan.layout, plan.variables
        self.result: Any = None
        self.devices: list[Any] = []
        # Gives, by its key, a stand-in for an array that was donated.
        self.recall: Callable[[str], Any] = lambda key: None
        self.recalls_earlier_state = False

    @property
    def device(self) -> str:
        return devices.name_of(min(self.devices, key=lambda device: device.id))

    @property
    def weights(self) -> list[Any]:
        return [self.arguments.arrays[at] for at in self.layout.weights]

    def state(self) -> dict[str, Any]:
        return {key: self.arguments.arrays[at] for at, key in self.variables.keys.items()}

    @property
    def has_state(self) -> bool:
        return not any(map(is_deleted, self.state().values()))

    def copy_what_is_donated(self) -> None:
        with jax.debug_nans(False):
            for at in self.plan.copied:
                self.arguments.put(at, jnp.copy(self.arguments.arrays[at]))

    def is_still_held(self) -> bool:
        """Whether the script has the weights from before the step, and so may yet discard the step's."""
        at = min(self.layout.weights, key=lambda at: self.arguments.arrays[at].size)
        if at in self.plan.copied or is_deleted(self.arguments.arrays[at]):
            return False
        original = weakref.ref(self.arguments.arrays[at])
        with jax.debug_nans(False):
            self.arguments.put(at, self.arguments.arrays[at].copy())
        if original() is not None:
            self.arguments.put(at, original())
        return original() is not None

    def inputs(self) -> list[Any]:
        """For a replay."""
        arrays = list(self.arguments.arrays)
        if not all(getattr(each, "is_fully_addressable", True) for each in arrays):
            raise NotRun("parts of its arrays are in other processes")
        if size_of(arrays) > max(SMALL_BYTES, free_space.free_memory() // _COPIES_IN_A_REPLAY):
            raise NotRun("there is too little free memory for a replay")
        for at, array in enumerate(arrays):
            if is_deleted(array):
                stand_in = self.recall(self.variables.keys.get(at, ""))
                if stand_in is None or is_deleted(stand_in) or stand_in.shape != array.shape:
                    raise NotRun("its arguments were donated, and no copy of them could be kept")
                arrays[at] = stand_in.astype(array.dtype, copy=False)
        return arrays


def is_deleted(array: Any) -> bool:
    return isinstance(array, jax.Array) and array.is_deleted()
