"""Decide from each step's numbers whether it did harm."""

from __future__ import annotations

import hashlib
import math
import random
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Callable

import numpy as np

from ..core import spot_checks
from ..core.base.locations import Site
from ..core.detect.overflows import Overflows
from ..core.detect.symptom import Symptom
from ..core.heal.policy import LiveStep
from ..core.record.history import Reading
from ..core.session import STEPS_MARKED, Session
from ..core.stop.rescue import TrainingState
from .base.nodes import Framework
from .diagnose.recorded_step import OpListRecordedStep
from .replay.walk import Step

# A smaller factor is taken for the weight of a term, unless the same model has had a larger one.
LEAST_OWN_SCALE = 1024


@dataclass
class StepReading:
    """The norms are finite exactly when their tensors are."""

    loss: float | None
    gradient_norm: float | None
    # Before the update.
    weight_norm: float | None
    site: Callable[[], Site | None]
    # Called only for a step that needs experiments. The argument says whether bad gradients alone are its symptom.
    record: Callable[[bool], Step]
    # None if the weights are updated later, outside the step.
    weights_are_sound: bool | None = None
    # A running statistic that the step left not finite.
    bad_buffer: str | None = None
    loss_scale: float | None = None
    learning_rate: float | None = None
    update_site: Callable[[], Site | None] = lambda: None
    live: LiveStep | None = None
    # Names the weights that the step trains. A sweep's next trial has another.
    model: Hashable = None
    # Reads the weights and the optimizer's state as they were before this step's update.
    state_before: Callable[[], TrainingState] | None = None
    # The update was made in spite of bad gradients, which the script must have replaced.
    weights_moved: bool = False
    # If `loss` is a product: the factor that depends on the weights, and the one that does not.
    factors: tuple[float, float] | None = None
    # It shares its update with the step before, as when both gradients of a GAN are taken first.
    shares_update: bool = False


class Monitor:
    def __init__(self, session: Session, framework: Framework) -> None:
        self.session, self._framework = session, framework
        self.restart()

    def restart(self) -> None:
        # Bad gradients under a finite loss. They do harm only if an update takes them: the script may skip it.
        self.pending: tuple[OpListRecordedStep, Symptom] | None = None
        self._spot_checks = spot_checks.SpotChecks(self.session)
        self._overflows = Overflows()
        self._model: Hashable = None
        # The last step was bad, and no update has followed it yet.
        self._awaits_update = False
        # Of a loss scaler that the script wrote itself: its scale at this step, and the models that have one.
        self._own_scale: float | None = None
        self._scaled_models: deque[Hashable] = deque(maxlen=8)

    def describe_run(self, devices: list[str], dtype: str) -> None:
        self.session.environment.update(self._framework.describe_stack(devices), dtype=dtype)

    def after_step(self, seen: StepReading) -> None:
        session, number, seen = self.session, self.session.steps, self._unscaled(seen)
        if number < STEPS_MARKED:
            session.random_marks.append(_random_mark(session.environment))
        session.add_step(Reading(number, seen.loss, seen.gradient_norm, seen.weight_norm, seen.learning_rate))
        gradients_are_sound = math.isfinite(seen.gradient_norm or 0)
        weights_hit = seen.weights_are_sound is False
        is_bad = not (gradients_are_sound and math.isfinite(seen.loss or 0))
        follows_bad = self._awaits_update and seen.shares_update
        # A skip that is counted after the next trial has begun would make the last one current again.
        if self._awaits_update and not follows_bad and session.stopping.policy.is_current(self._model):
            self._skipped()
        self._model = seen.model
        self._keep_state(seen, is_at_risk=weights_hit or (is_bad and seen.weights_are_sound is None))
        session.live = seen.live
        if not math.isfinite(seen.loss or 0):
            recovers = gradients_are_sound and seen.gradient_norm is not None and not weights_hit
            self._report(seen, "forward", f"the loss was {seen.loss}", weights_hit=weights_hit, can_recover=recovers)
        elif weights_hit and gradients_are_sound:
            culprit = "step" if seen.gradient_norm is None else "update"
            self._report(seen, "update", f"the {culprit} left a weight that is not finite", weights_hit=True)
        elif not gradients_are_sound:
            self._bad_gradients(seen, weights_hit)
        elif seen.bad_buffer:
            self._report(seen, "forward", f"the buffer {seen.bad_buffer} was not finite")
        elif not follows_bad:
            self._sound_step(seen)
        session.live = None
        session.updates += seen.weights_are_sound is not None
        is_healed = session.has_healed(number)
        self._awaits_update = follows_bad or (is_bad and not is_healed)
        if seen.weights_are_sound is not None:
            was_made = gradients_are_sound or is_healed or seen.weights_moved
            self._note_update(seen.weights_are_sound or is_healed, was_made)
        session.end_step()

    def _unscaled(self, seen: StepReading) -> StepReading:
        """A guess. It changes only what is shown, and leaves it to the update to say whether an overflow did harm."""
        self._own_scale = None
        if seen.factors is None or seen.loss_scale is not None:
            return seen
        loss, scale = seen.factors
        is_known = seen.model in self._scaled_models
        # 65,536 is infinite in float16.
        is_round = scale == math.inf or math.frexp(scale)[0] == 0.5
        if not (scale > 1 if is_known else is_round and scale >= LEAST_OWN_SCALE):
            return seen
        if not is_known:
            self._scaled_models.append(seen.model)
        self._own_scale = scale
        return replace(seen, loss=loss, gradient_norm=seen.gradient_norm and seen.gradient_norm / scale)

    def _keep_state(self, seen: StepReading, is_at_risk: bool) -> None:
        stopping = self.session.stopping
        if seen.state_before is None or not stopping.weights_finite:
            return
        if is_at_risk and (seen.loss_scale is None or seen.weights_are_sound is False):
            stopping.rescue.keep(seen.state_before, self.session.updates, seen.weights_are_sound is False)
        elif stopping.rescue.is_snapshot_due:
            stopping.rescue.snapshot(seen.state_before, self.session.updates)

    def _skipped(self) -> None:
        self._awaits_update = False
        self._overflows.skipped()
        self.session.update_skipped(self._model)

    def _note_update(self, weights_are_sound: bool, was_made: bool) -> None:
        if weights_are_sound and not was_made:
            self._skipped()
            return
        self._awaits_update = False
        self._overflows.updated(None)
        self.session.stopping.updated(self._model, weights_are_sound)

    def after_update(self, weights_are_sound: bool, weights_moved: bool = False) -> None:
        """For an update outside the step. May raise the stop."""
        if self.pending is not None and not weights_are_sound:
            (recorded, symptom), self.pending = self.pending, None
            self.session.diagnose(recorded, replace(symptom, weights_hit=True))
        # After the diagnosis, which a run that is known to be dead does not get.
        self._note_update(weights_are_sound, weights_moved or not self._awaits_update)

    def after_unrecorded_update(
        self, weights_are_sound: bool, site: Callable[[], Site | None], weights_moved: bool = False
    ) -> None:
        """Like `after_update`, where the update's own ops cannot be replayed."""
        session = self.session
        if not weights_are_sound and self.pending is None and session.finding is None:
            session.stopping.measured(self._model, False)
            what = "the update left a weight that is not finite"
            symptom = Symptom(session.steps - 1, session.updates, "update", what, site(), True, update_site=site())
            session.diagnose(OpListRecordedStep(self._framework, Step(), session.updates, site()), symptom)
        self.after_update(weights_are_sound, weights_moved)
        session.updates += 1

    def finish(self) -> None:
        if self.pending is not None:
            self.session.note_unused(self.pending[1].step)

    def _bad_step(
        self, seen: StepReading, phase: str, what: str, by_gradients: bool = False, **details: Any
    ) -> tuple[OpListRecordedStep, Symptom]:
        session, step, site = self.session, seen.record(by_gradients), seen.site()
        step.gradient_ceiling = details.pop("gradient_ceiling", None)
        symptom = Symptom(session.steps - 1, session.updates, phase, what, site, False, seen.loss, step.is_approximate)
        symptom = replace(symptom, update_site=seen.update_site(), **details)
        return OpListRecordedStep(self._framework, step, session.updates, site), symptom

    def _report(self, seen: StepReading, phase: str, what: str, by_gradients: bool = False, **details: Any) -> None:
        self.pending = None
        if self.session.wants_diagnosis or (details.get("weights_hit") and self.session.wants_fatal_diagnosis):
            self.session.diagnose(*self._bad_step(seen, phase, what, by_gradients, **details))
        else:
            self.session.count_bad_step(self.session.steps - 1)

    def _bad_gradients(self, seen: StepReading, weights_hit: bool) -> None:
        what = "a gradient was not finite"
        # A loss scaler halves its scale at each overflow, so one that has come down to 1 has tried them all.
        has_sunk = seen.loss_scale is not None and seen.loss_scale <= 1
        is_dead = self.session.finding is not None and not self.session.stopping.weights_finite
        if weights_hit or has_sunk or is_dead or self._overflows.is_hopeless(seen.loss_scale):
            self._report(seen, "backward", what, by_gradients=True, weights_hit=weights_hit)
        elif seen.loss_scale is not None:
            self.session.skipped_steps += 1
        elif seen.weights_are_sound:
            self.session.note_discarded(self.session.steps - 1)
        elif seen.live is not None and self._own_scale is None:  # a scaler must see its overflow, to come down
            self._report(seen, "backward", what, by_gradients=True)
        elif self.pending is None:
            self.pending = self._bad_step(seen, "backward", what, by_gradients=True)

    def _sound_step(self, seen: StepReading) -> None:
        session, norm = self.session, seen.gradient_norm
        if self.pending is not None:
            session.note_discarded(self.pending[1].step)
            self.pending = None
        if session.finding is not None or not session.experiments_allowed:
            return
        if norm is not None and self._spot_checks.spikes.gradient_spikes(session.steps - 1, norm, seen.loss):
            ceiling = norm * (seen.loss_scale or self._own_scale or 1) / spot_checks.REPEATED_WITHIN
            what = f"the gradient norm leapt to {norm:.3g}"
            self._spot_checks.examine_gradient_spike(
                *self._bad_step(seen, "backward", what, True, gradient_ceiling=ceiling)
            )
        if self._spot_checks.audit_is_due:
            self._spot_checks.audit(*self._bad_step(seen, "forward", spot_checks.DISAGREEMENT))


def _random_mark(environment: dict[str, Any]) -> str:
    """These frameworks draw other numbers on each kind of device, so a run on a card matches no run on the CPU."""
    cards = [card["name"] for card in environment.get("devices", ()) if card["device"].startswith("cuda")]
    return hashlib.sha256(repr((random.getstate(), np.random.get_state(), cards)).encode()).hexdigest()[:16]
