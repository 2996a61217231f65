"""A backward pass and an update, as steps that the shared replay code can walk."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...core.base.errors import NotRun
from ...oplist.base.nodes import Cell, Ending
from ...oplist.replay.walk import Baseline, Replay, Step
from ..base import internals
from ..record.tape import Ref, Tape
from .optimizers import FirstWeights
from .program import Program


@dataclass
class Backward:
    """A call of `GradManager.backward`, as the tape had it just before."""

    losses: list[Ref]
    seeds: list[Any]
    leaves: list[Ref]
    statistics: list[Ref]
    # What a GradScaler multiplied the seeds by.
    scale: float
    has_gap: bool
    loss: float | None
    # See `StepReading.factors`.
    factors: tuple[float, float] | None = None
    # Those that the kernel refuses. The loss may not show them.
    inverses: list[Ref] = field(default_factory=list)


class BackwardStep(Step):
    def __init__(self, tape: Tape, backward: Backward, is_first: bool, first_weights: FirstWeights) -> None:
        self._backward, self._first_weights = backward, first_weights
        results = [*backward.losses, *backward.statistics, *backward.inverses]
        self._program = Program(tape, results, "forward", is_first, backward.has_gap)
        self._seeds = [internals.to_array(seed) for seed in backward.seeds] or [1] * len(backward.losses)
        self.is_approximate = self._program.is_approximate
        # Of the latest walk, by the id of the script's tensor.
        self.gradients_by_owner: dict[int, Cell] = {}

    @property
    def has_erratic_kernel(self) -> bool:
        return any(call.kernel and call.kernel.has_erratic_weight_gradient for call in self._program.calls)

    def walk(self, replay: Replay) -> Ending:
        ending, by_leaf = self._walk(replay, {})
        self.gradients_by_owner = {id(ref.owner): cell for ref, cell in by_leaf.items()}
        return ending

    def _walk(self, replay: Replay, weights: Mapping[Ref, Any]) -> tuple[Ending, dict[Ref, Cell]]:
        backward, walk = self._backward, self._program.forward(replay, weights)
        by_leaf = walk.backward(zip(backward.losses, self._seeds), backward.leaves)
        gradients = list(by_leaf.values())
        checked = {
            "inverses": [walk.cell(ref) for ref in backward.inverses],
            "gradients": gradients,
            "buffers": [walk.cell(ref) for ref in backward.statistics],
        }
        return Ending([walk.cell(ref) for ref in backward.losses], checked, gradients), by_leaf

    def train_afresh(self, divisor: float, updates: int) -> list[float]:
        if not self._backward.losses:
            raise NotRun("the step did not get as far as its loss")
        leaves = [ref for ref in self._backward.leaves if ref in self._program.sources]
        restart = self._first_weights.restart([ref.owner for ref in leaves], divisor)
        losses: list[float] = []
        for _ in range(updates + 1):
            weights = {ref: restart.weight(ref.owner) for ref in leaves if restart.owns(ref.owner)}
            ending, gradients = self._walk(Replay(Baseline(), self.deadline), weights)
            losses.append(sum(float(cell.data.sum()) for cell in ending.losses))
            if not math.isfinite(losses[-1]):
                break
            restart.update([(ref.owner, cell.data / self._backward.scale) for ref, cell in gradients.items()])
        return losses


class UpdateStep(Step):
    def __init__(self, tape: Tape, updated_weight: Ref, is_first: bool) -> None:
        self._weight = updated_weight
        self._program = Program(tape, [updated_weight], "update", is_first, has_gap=False)

    def walk(self, replay: Replay) -> Ending:
        return Ending([], {"weights": [self._program.forward(replay, {}).cell(self._weight)]})
