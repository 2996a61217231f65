"""Retry a training function's call, or hand the script its old state back."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from ...core.base.errors import NotRun
from ...core.heal import remedy as actions
from ...core.heal.policy import MOST_RETRIES, HealedStep
from ...core.heal.remedy import Remedy
from ...core.replay.changes import Change
from ...core.replay.protocols import RecordedStep
from ...core.trace.graph import Role
from ...oplist.diagnose.samples import order_for
from ..detect.measure import Measurement
from ..record.call import Call


class JaxLiveStep:
    is_shared = False

    def __init__(self, call: Call) -> None:
        self._call = call
        self._healed_step: HealedStep | None = None

    def tailor(self, remedy: Remedy, recorded: RecordedStep) -> Remedy | None:
        # Gradients that were merely returned cannot be taken back.
        can_skip = remedy.action == actions.SKIP and self._call.layout.new_weights
        return remedy if remedy.action in (actions.RETRY, actions.WITHOUT_SAMPLES) or can_skip else None

    def prepare(self, remedy: Remedy, recorded: RecordedStep, batch: Change | None) -> None:
        if remedy.action == actions.SKIP:
            self._take_back()
            return
        call, arrays = self._call, self._call.arguments.arrays
        if remedy.action == actions.WITHOUT_SAMPLES:
            order = order_for(batch, recorded)
            arrays = [
                _reordered(each, order) if role is Role.BATCH else each for each, role in zip(arrays, call.layout.roles)
            ]
        accepted: list[HealedStep] = []
        for _ in range(MOST_RETRIES):
            call.result = call.arguments.passed_to(call.function, arrays)
            numbers = Measurement(call).read()
            # A faulty device can return finite garbage, so two runs must agree.
            mark = HealedStep(numbers.loss, numbers.gradient_norm or numbers.weight_norm)
            if numbers.are_sound and any(map(mark.agrees_with, accepted)):
                self._healed_step = HealedStep(numbers.loss, numbers.gradient_norm)
                return
            accepted += [mark] * numbers.are_sound
        raise NotRun("no two runs of the step were finite and agreed")

    def _take_back(self) -> None:
        call = self._call
        results, tree = jax.tree_util.tree_flatten(call.result)
        for at, source in call.layout.successors.items():
            results[at] = jnp.asarray(call.arguments.arrays[source])
        call.result = tree.unflatten(results)

    def commit(self) -> HealedStep | None:
        return self._healed_step


def _reordered(array: Any, order: Any) -> Any:
    if array.shape[:1] != order.shape:
        return array
    return jax.device_put(array[order], array.sharding) if isinstance(array, jax.Array) else array[order]
