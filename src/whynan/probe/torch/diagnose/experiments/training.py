"""Train on recorded steps, with copies of the weights and the optimizers' state. The script's are never written."""

from __future__ import annotations

import contextlib
import copy
import math
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ....core.base import free_space, signals
from ....core.base.errors import NotRun
from ....core.replay.muting import muted
from ...base import active_remedies, compat, devices, global_state, internals, measure
from ...record.calls import size_in_bytes
from ...record.optimizers import weights_of
from ...record.step_log import Logged
from ...replay.intervention import Intervention
from ...replay.replay import Replay
from ...replay.sandbox import hold_back_other_threads

# The weights, two slots each, and the gradients of a pass beside their sum.
_COPIES = 5


class SavedState(Protocol):
    def saved_values(self) -> dict[int, Tensor]: ...

    def saved_slots(self, optimizer: Optimizer) -> dict[int, Any]: ...


class Taken(NamedTuple):
    loss: float | None
    gradient_norm: float | None


class Training:
    def __init__(self, replay: Replay, optimizers: Sequence[Optimizer], start: SavedState | None) -> None:
        """With no `start`, from the state as it is now."""
        self._replay, self._optimizers, self._start = replay, optimizers, start
        self._shells: dict[int, Any] = {}
        # They share the memory of a weight's copy, and not its version, which a live graph would check.
        self._aliases: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor] = {}
        # Changes each group of each optimizer before an update. It is given the group's place.
        self.adjust: Callable[[dict[str, Any], int], None] = lambda group, at: None

    @contextlib.contextmanager
    def begun(self) -> Iterator[Training]:
        if self._replay.world.split.is_in_use or self._replay.program.stage:
            raise NotRun("the updates of a model that is split among ranks cannot be repeated")
        weights = {id(w): w for each in self._optimizers for w in weights_of(each) if w.requires_grad}
        if not all(measure.floats_of(weight) is weight for weight in weights.values()):
            raise NotRun("its weights are not plain tensors")
        if any("distributed" in type(each).__module__ for each in self._optimizers):
            raise NotRun("the optimizer communicates with other processes")
        for device in {weight.device for weight in weights.values()}:
            size = sum(size_in_bytes(weight) for weight in weights.values() if weight.device == device)
            if 2 * _COPIES * size > (devices.free_bytes(device) or free_space.free_memory()):
                raise NotRun("there is too little free memory for a copy of the training's state")
        saved = self._start.saved_values() if self._start else {}
        with contextlib.ExitStack() as undo, signals.deferred():
            undo.callback(global_state.set_random_state, global_state.random_state_now())
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(muted())
            hold_back_other_threads(undo)
            for key, weight in weights.items():
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = saved.get(key, weight.data).to(weight.device, copy=True)
                self._aliases[key] = nn.Parameter(weight.data)
            yield self

    def take(self, logged: Logged, intervention: Intervention | None, updates: bool = True) -> Taken:
        """With no intervention, the pass is left out. NaN if anything in it or its update was not finite."""
        if time.monotonic() > self._replay.deadline or signals.is_urgent():
            raise NotRun("the time budget ran out")
        if logged.is_fresh:
            self._gradients = {}
        taken = Taken(None, None)
        if logged.program is not None and intervention is not None:
            with self._replay.of(logged.program):
                result = self._replay.run(intervention)
            if not result.finite:
                return Taken(math.nan, math.nan)
            pairs = [
                (id(leaf), each) for leaf, each in zip(logged.program.leaves, result.gradients) if each is not None
            ]
            taken = Taken(result.loss, measure.total(measure.read([], [each for _, each in pairs])[1]))
            for key, gradient in pairs:
                self._gradients[key] = self._gradients[key] + gradient if key in self._gradients else gradient
        if updates and logged.updates and self._gradients and not self._update(logged, intervention):
            return Taken(math.nan, math.nan)
        return taken

    def _update(self, logged: Logged, intervention: Intervention | None) -> bool:
        for key, alias in self._aliases.items():
            alias.grad = self._gradients[key].to(alias.dtype) if key in self._gradients else None
        mode = intervention and intervention.in_updates
        try:
            with compat.with_function_modes(), mode or contextlib.nullcontext():
                if logged.clip is not None:
                    logged.clip([alias for alias in self._aliases.values() if alias.grad is not None])
                for reference, rates in logged.updates:
                    shell = self._shell_of(reference)
                    for at, (group, rate) in enumerate(zip(shell.param_groups, rates)):
                        group["lr"] = rate
                        self.adjust(group, at)
                    shell.step()
        except NotRun:
            raise
        except Exception as error:
            if "overflow" in str(error):
                return False
            raise NotRun(f"the update raised {type(error).__name__}: {error}".splitlines()[0][:200]) from None
        return all(map(math.isfinite, measure.read([], list(self._aliases.values()))[1]))

    def _shell_of(self, reference: weakref.ref[Optimizer]) -> Any:
        optimizer = reference()
        if optimizer is None or not any(optimizer is each for each in self._optimizers):
            raise NotRun("the script has replaced its optimizer since")
        if id(optimizer) not in self._shells:
            weights = weights_of(optimizer)
            live = {at: optimizer.state[weight] for at, weight in enumerate(weights) if weight in optimizer.state}
            state: dict[Tensor, Any] = defaultdict(dict)
            for at, slots in (self._start.saved_slots(optimizer) if self._start else live).items():
                if id(weights[at]) in self._aliases:
                    like = live.get(at, {})
                    state[self._aliases[id(weights[at])]] = {
                        key: _copy(slot, like.get(key)) for key, slot in slots.items()
                    }
            groups = [
                {**group, "params": [self._aliases[id(w)] for w in group["params"] if id(w) in self._aliases]}
                for group in optimizer.param_groups
            ]
            self._shells[id(optimizer)] = internals.optimizer_shell(optimizer, groups, state)
        return self._shells[id(optimizer)]


def _copy(slot: Any, like: Any) -> Any:
    if isinstance(slot, Tensor):
        return slot.detach().to(like.device if isinstance(like, Tensor) else slot.device, copy=True)
    return copy.deepcopy(slot)


def at_present_rates(optimizers: Sequence[Optimizer]) -> list[tuple[weakref.ref[Optimizer], list[Any]]]:
    return [(weakref.ref(each), active_remedies.rates_of(each)) for each in optimizers]
