"""Retry the live step by a replay, or take it back."""

from __future__ import annotations

from typing import Any

from megengine import Tensor
from megengine import functional as F

from ...core.heal import remedy as actions
from ...core.heal.policy import HealedStep, SkippedUpdates
from ...core.heal.remedy import Remedy
from ...core.replay.changes import Change
from ...core.replay.protocols import RecordedStep
from ...oplist.base.nodes import Ending
from ...oplist.diagnose.recorded_step import OpListRecordedStep
from ..base import internals
from ..record.tape import Tape
from ..replay.steps import BackwardStep


class MegEngineLiveStep:
    """Made before the backward pass, which adds its gradients to those of earlier passes."""

    is_shared = False

    def __init__(self, tape: Tape, weights: list[Any], losses: list[Any], skipped: SkippedUpdates) -> None:
        self.step: BackwardStep | None = None
        self._weights, self._losses, self._skipped = weights, losses, skipped
        skipped.cancel(weights)
        self._earlier = {id(each): internals.snapshot(each.grad) for each in weights if each.grad is not None}
        self._statistics = [(held, tape.earlier_statistics[key]) for key, held in tape.statistics.items()]
        self._redone: tuple[Ending, HealedStep] | None = None

    def tailor(self, remedy: Remedy, recorded: RecordedStep) -> Remedy | None:
        return remedy if remedy.action in (actions.RETRY, actions.SKIP, actions.WITHOUT_SAMPLES) else None

    def prepare(self, remedy: Remedy, recorded: RecordedStep, batch: Change | None) -> None:
        assert isinstance(recorded, OpListRecordedStep)
        self._redone = None if remedy.action == actions.SKIP else recorded.redo(batch)

    def commit(self) -> HealedStep | None:
        assert self.step is not None
        redone = self.step.gradients_by_owner if self._redone else {}
        for weight in (weight for weight in self._weights if weight.grad is not None):
            gradient = self._earlier.get(id(weight), F.zeros_like(weight.grad))
            if id(weight) in redone:
                gradient = gradient + Tensor(redone[id(weight)].data, device=weight.device)
            elif id(weight) not in self._earlier:
                self._skipped.skip([weight])
            weight.grad = gradient
        # A retry goes without this batch's share of the running statistics too.
        for held, earlier in self._statistics:
            held[...] = earlier
        if self._redone is None:
            return None
        ending, healed_step = self._redone
        for loss, cell in zip(self._losses, ending.losses):
            internals.overwrite(loss, Tensor(cell.data, device=loss.device))
        return healed_step
