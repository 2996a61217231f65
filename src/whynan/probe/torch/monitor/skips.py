"""Follow bad gradients to their end: an update takes them, or the script or its loss scaler throws them away."""

from __future__ import annotations

import weakref
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...core.detect.overflows import Overflows
from ..base import measure
from ..record.step import Step
from .bad_steps import BadStep, BadSteps


class Skips:
    def __init__(self, bad_steps: BadSteps) -> None:
        self._bad_steps, self._session = bad_steps, bad_steps.session
        self._overflows = Overflows()
        # From a bad pass until its gradients are taken or thrown away.
        self.has_bad_gradients = False
        # That pass, while it may yet have to be explained as the one that killed the run.
        self.fatal_step: BadStep | None = None
        self.scale: float | None = None
        self._witness: Tensor | None = None
        # An engine that takes the gradients away, and its count of skipped updates.
        self._engine: tuple[weakref.ref[Any], Any] | None = None
        # The first bad pass since the last update. The weights are still the ones that it saw.
        self._first: BadStep | None = None
        self._can_replay = True

    def bad_pass(self, step: Step, engine: Any) -> None:
        self.has_bad_gradients = True
        self._engine = engine and (weakref.ref(engine), getattr(engine, "skipped_steps", None))
        self._witness = next((leaf for leaf in step.leaves if _has_bad_gradient(leaf)), None)

    def before_backward(self) -> None:
        """May raise the stop."""
        if not self.has_bad_gradients or not self._were_thrown_away():
            return
        key = self._bad_steps.optimizers.key_of(self._witness)
        self.settle()
        self._overflows.skipped()
        self._session.update_skipped(key)

    def _were_thrown_away(self) -> bool:
        if self._engine is not None:
            return bool(self._engine[1] is None or getattr(self._engine[0](), "skipped_steps", None) != self._engine[1])
        return self._witness is None or not _has_bad_gradient(self._witness)

    def gradients_sound(self) -> None:
        if self.has_bad_gradients and self._engine is None:  # an engine adds up the passes out of sight
            self.settle()

    def settle(self) -> None:
        pending, self._bad_steps.pending = self._bad_steps.pending, None
        self.has_bad_gradients, self._witness, self._engine, self.fatal_step = False, None, None, None
        if pending is not None and not self.scale:
            self._session.note_discarded(pending.symptom.step)

    def updated(self) -> None:
        self._first = None
        self._overflows.updated(self.scale)

    def hold(self, bad_step: BadStep) -> None:
        """Bad gradients under a finite loss do harm only if an update takes them, or none is ever made again."""
        bad_steps, session, scale = self._bad_steps, self._session, self.scale
        self._first = self._first or bad_step
        culprit = self._culprit(bad_step) if self._overflows.is_suspicious(scale) else None
        # No replay on one rank shows a bad link, or a sharded model.
        is_untestable = not self._can_replay or bad_step.symptom.is_reduced
        if culprit is None and self._overflows.is_hopeless(scale if is_untestable else None):
            what = f"a gradient was not finite, and the last {self._overflows.streak:,} updates were all skipped"
            culprit = BadStep(bad_step.recorded, replace(bad_step.symptom, what=what))
        if culprit is None and bad_steps.is_asked_to_join(wait=not scale and bad_steps.pending is None):
            culprit = bad_steps.pending or bad_step
        if culprit is not None:
            self._first = None
            bad_steps.report(culprit)
        else:
            session.skipped_steps += bool(scale)
            bad_steps.pending = bad_steps.pending or bad_step

    def _culprit(self, latest: BadStep) -> BadStep | None:
        """A pass that fails at any loss scale. The ranks of a job can only agree on the latest."""
        first = self._first if self._session.rank is None else None
        for bad_step in [latest] if first is None or first is latest else [first, latest]:
            fails = bad_step.recorded.fails_at_any_loss_scale() if self._session.experiments_allowed else None
            self._can_replay = fails is not None
            if fails:
                return bad_step
        return None

    def finish(self, died_of_nan: bool) -> None:
        """The script is over, so a replay can disturb nothing."""
        session, last = self._session, self._bad_steps.pending
        if last is None or session.finding is not None:
            return
        culprit = last if died_of_nan else self._culprit(last) if self.scale and self._overflows.streak else None
        if culprit is not None:
            self._bad_steps.report(culprit)
        elif not self.scale:
            session.note_unused((self._first or last).symptom.step)
        elif not session.updates:
            session.note("unused", "The loss scaler skipped every update, so nothing was learned.")


def _has_bad_gradient(leaf: Tensor) -> bool:
    return leaf.grad is not None and not measure.is_finite(leaf.grad)
