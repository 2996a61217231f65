"""Repeat an optimizer's work on stand-ins for its weights: one update, or a training from the first weights."""

from __future__ import annotations

import contextlib
import math
import tempfile
import weakref
from collections.abc import Hashable
from typing import IO, Any

import numpy as np
from megengine import Parameter, Tensor

from ...core.base.errors import NotRun
from ...core.trace.graph import Role
from ..base import internals
from ..record.tape import Ref, Tape
from .program import Names

_MOST_FIRST_ELEMENTS = 64 << 20


def weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class Update:
    """What an optimizer is about to replace. Holding it keeps one copy of the weights and the state alive."""

    def __init__(self, optimizer: Any) -> None:
        self.weights = [weight for weight in weights_of(optimizer) if weight.grad is not None]
        self._optimizer = optimizer
        self._before = {id(weight): self._state_of(weight) for weight in self.weights}

    def _state_of(self, weight: Any) -> tuple[Any, Any, dict[str, Any]]:
        slots = internals.slots_of(self._optimizer, weight)
        kept = {name: internals.snapshot(slot) if isinstance(slot, Tensor) else slot for name, slot in slots.items()}
        # Some optimizers add the weight decay to the gradient that they were given.
        return internals.snapshot(weight), weight.grad.detach(), kept

    def values_before(self) -> dict[Hashable, Any]:
        """By the keys of `state.Parameters`."""
        found: dict[Hashable, Any] = {}
        for key, (weight, _, slots) in self._before.items():
            found[key] = weight
            found.update(((key, name), slot) for name, slot in slots.items())
        return found

    def harmed(self, weight: Any) -> bool:
        """An infinity that was there before may be a mask."""
        before, after = self._before[id(weight)][0].numpy(), weight.numpy()
        is_mask = np.isinf(before) & (before == after) & (not internals.updates_in_place())
        return bool((~np.isfinite(after) & ~is_mask).any())

    def record(self, tape: Tape, weight: Any) -> Ref:
        """Repeat the update of one weight while the tape is listening."""
        before, gradient, slots = self._before[id(weight)]
        stand_in, name = Parameter(before), Names(tape).of_tensor(weight)
        stand_in.grad = gradient
        tape.given(stand_in, Role.WEIGHT, weight)
        tape.given(gradient, Role.UNTRACED, f"gradient of {name}")
        for slot_name, slot in slots.items():
            if isinstance(slot, Tensor):
                tape.given(slot, Role.SLOT, f"{slot_name} of {name}")
        group = next(group for group in self._optimizer.param_groups if any(each is weight for each in group["params"]))
        internals.run_updates(
            internals.optimizer_shell(self._optimizer, [{**group, "params": [stand_in]}], {stand_in: slots})
        )
        return tape.ref(stand_in)


class FirstWeights:
    """Each optimizer's weights before its first update. They wait in a nameless file, and so take no memory."""

    def __init__(self) -> None:
        self._files: weakref.WeakKeyDictionary[Any, IO[bytes] | None] = weakref.WeakKeyDictionary()

    def keep(self, optimizer: Any) -> None:
        if optimizer in self._files:
            return
        self._files[optimizer], weights = None, weights_of(optimizer)
        if sum(math.prod(internals.shape_of(weight)) for weight in weights) <= _MOST_FIRST_ELEMENTS:
            with contextlib.suppress(OSError):
                file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(optimizer, file.close)
                np.savez(file, *(weight.numpy() for weight in weights))
                file.flush()
                self._files[optimizer] = file

    def restart(self, weights: list[Any], divisor: float) -> Restart:
        wanted = set(map(id, weights))
        for optimizer, file in self._files.items():
            if file is not None and not wanted.isdisjoint(map(id, weights_of(optimizer))):
                file.seek(0)
                return Restart(optimizer, list(np.load(file).values()), divisor)
        raise NotRun("the first weights were not kept")


class Restart:
    """A fresh optimizer of the same kind, on the first weights, with its rate divided."""

    def __init__(self, optimizer: Any, first: list[Any], divisor: float) -> None:
        weights = weights_of(optimizer)
        if len(weights) != len(first):
            raise NotRun("the optimizer has other weights than it began with")
        self._stand_ins = {id(old): Parameter(data, device=old.device) for old, data in zip(weights, first)}
        groups = [
            {**group, "lr": group["lr"] / divisor, "params": [self._stand_ins[id(old)] for old in group["params"]]}
            for group in optimizer.param_groups
        ]
        self._shell = internals.optimizer_shell(optimizer, groups, None)

    def owns(self, weight: Any) -> bool:
        return id(weight) in self._stand_ins

    def weight(self, weight: Any) -> Any:
        return internals.to_array(self._stand_ins[id(weight)])

    def update(self, gradients: list[tuple[Any, Any]]) -> None:
        for weight, data in gradients:
            if self.owns(weight):
                self._stand_ins[id(weight)].grad = Tensor(data, dtype=weight.dtype, device=weight.device)
        internals.run_updates(self._shell)
