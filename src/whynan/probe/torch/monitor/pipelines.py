"""Gather the backward passes of a pipeline's schedule into one step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable

from torch import Tensor

from ..heal.joint_step import JointLiveStep
from ..record.pipeline import PipelineStep
from .updates import UpdateWatch

# Takes the schedule's step again, given how to change its tensors. Returns the loss.
Again = Callable[[Callable[[Tensor], Tensor]], Any]


class PipelineWatch:
    def __init__(self, updates: UpdateWatch, conclude: Callable[[PipelineStep, JointLiveStep | None], None]) -> None:
        self._updates, self._bad_steps, self._session = updates, updates.bad_steps, updates.session
        self._conclude = conclude
        self.step: PipelineStep | None = None
        self._live: JointLiveStep | None = None

    def before_schedule(self, again: Again) -> None:
        self._bad_steps.join_job()
        optimizers = self._bad_steps.optimizers
        self.step = PipelineStep(self._bad_steps.tape, optimizers)
        self._set_finishing(True)
        if self._session.healer is not None and self._session.rank is not None:
            self._live = JointLiveStep(self.step, self._updates.skipped, optimizers.weights())
            self._live.schedule = again

    def before_microbatch(self, stage: Any, results: Any, seeds: Any, inputs: Any) -> None:
        if self.step is not None:
            self.step.add_pass(stage, results, seeds, inputs)
            if self._bad_steps.own_gradients is not None:
                self._bad_steps.own_gradients.expect_shards(self.step, [stage.submod])

    def after_schedule(self, is_whole: bool) -> None:
        step, live, self.step, self._live = self.step, self._live, None, None
        self._set_finishing(False)
        if step is not None and is_whole and step.close():
            self._conclude(step, live)

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """For a step that healing takes again."""
        self._session.active = False
        try:
            yield
        finally:
            self._session.active = True

    def _set_finishing(self, is_finishing: bool) -> None:
        if self._session.channel is not None:
            self._session.channel.peers.is_finishing_step = is_finishing
