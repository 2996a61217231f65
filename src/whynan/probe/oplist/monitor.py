"""Hand each step of an op-by-op framework to the core, and follow its update."""

from __future__ import annotations

import hashlib
import math
import random
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable

import numpy as np

from ..core import spot_checks
from ..core.base.locations import Site
from ..core.detect.harm import Observation
from ..core.detect.symptom import Symptom
from ..core.heal.policy import LiveStep
from ..core.record.history import Reading
from ..core.record.snapshots import TrainingState
from ..core.record.timeline import Moment
from ..core.session import STEPS_MARKED, Session
from ..core.triage import BadStep, Triage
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
    # The symptom, where the numbers above only follow from it.
    event: str | None = None
    # Names the weight whose gradient has the largest norm.
    largest_gradient: Callable[[], str | None] = lambda: None


class Monitor:
    def __init__(self, session: Session, framework: Framework) -> None:
        self.session, self._framework = session, framework
        self.restart()

    def restart(self) -> None:
        self.triage = Triage(self.session)
        self._spot_checks = spot_checks.SpotChecks(self.session)
        self._model: Hashable = None
        self._recent_models: deque[Hashable] = deque(maxlen=8)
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
        if seen.model not in self._recent_models:
            self._recent_models.append(seen.model)
            session.rewind.snapshots.forget()
        session.rewind.add(
            Moment(number, session.updates, seen.loss, seen.gradient_norm, seen.learning_rate, seen.model)
        )
        gradients_are_sound = math.isfinite(seen.gradient_norm or 0)
        weights_hit = seen.weights_are_sound is False
        is_bad = not (gradients_are_sound and math.isfinite(seen.loss or 0))
        follows_bad = self._awaits_update and seen.shares_update
        if self._awaits_update and not follows_bad:
            self._skipped()
        self._model = seen.model
        self._keep_state(seen, is_at_risk=weights_hit or (is_bad and seen.weights_are_sound is None))
        session.live = seen.live
        # Healing cannot wait for the update. But a scaler must see its overflow, to come down.
        can_wait = seen.live is None or self._own_scale is not None
        numbers = seen.loss, seen.gradient_norm, seen.loss_scale, seen.weights_are_sound, seen.bad_buffer
        if (
            self.triage.after_backward(Observation(*numbers, can_wait), partial(self._bad_step, seen))
            and not follows_bad
        ):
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
        elif self.session.rewind.snapshots.is_due(self.session.updates):
            self.session.rewind.snapshot(seen.state_before, self.session.steps - 1, self.session.updates)

    def _skipped(self) -> None:
        self._awaits_update = False
        self.triage.update_skipped(self._model)

    def _note_update(self, weights_are_sound: bool, was_made: bool) -> None:
        if weights_are_sound and not was_made:
            self._skipped()
            return
        self._awaits_update = False
        self.triage.update_made(self._model, weights_are_sound)

    def after_update(self, weights_are_sound: bool, weights_moved: bool = False) -> None:
        """For an update outside the step. May raise the stop."""
        if not weights_are_sound:
            self.triage.update_takes_bad_gradients(weights_hit=True)
        # After the diagnosis, which a run that is known to be dead does not get.
        self._note_update(weights_are_sound, weights_moved or not self._awaits_update)

    def after_unrecorded_update(
        self, weights_are_sound: bool, site: Callable[[], Site | None], weights_moved: bool = False
    ) -> None:
        """Like `after_update`, where the update's own ops cannot be replayed."""
        session = self.session
        if not weights_are_sound and self.triage.pending is None and session.finding is None:
            session.stopping.measured(self._model, False)
            what = "the update left a weight that is not finite"
            symptom = Symptom(session.steps - 1, session.updates, "update", what, site(), True, update_site=site())
            session.diagnose(OpListRecordedStep(self._framework, Step(), session.updates, site()), symptom)
        self.after_update(weights_are_sound, weights_moved)
        session.updates += 1

    def _bad_step(self, seen: StepReading, phase: str, what: str, gradient_ceiling: float | None = None) -> BadStep:
        session, step, site = self.session, seen.record(phase == "backward"), seen.site()
        step.gradient_ceiling = gradient_ceiling
        details = seen.loss, step.is_approximate, seen.update_site()
        symptom = Symptom(session.steps - 1, session.updates, phase, seen.event or what, site, False, *details)
        recorded = OpListRecordedStep(self._framework, step, session.updates, site)
        recorded.loss_scale = seen.loss_scale or self._own_scale or 1.0
        return BadStep(recorded, symptom)

    def _sound_step(self, seen: StepReading) -> None:
        session, norm = self.session, seen.gradient_norm
        self.triage.gradients_discarded()
        if session.finding is not None or not session.experiments_allowed:
            return
        if norm is not None and self._spot_checks.spikes.gradient_spikes(session.steps - 1, norm, seen.loss):
            ceiling = norm * (seen.loss_scale or self._own_scale or 1) / spot_checks.REPEATED_WITHIN
            weight = seen.largest_gradient()
            what = f"the gradient norm jumped to {norm:.3g}" + f", most of all for the weight {weight}" * bool(weight)
            step = self._bad_step(seen, "backward", what, ceiling)
            self._spot_checks.examine_gradient_spike(step.recorded, step.symptom)
        self._spot_checks.examine_rise(lambda what: self._bad_step(seen, "update", what))
        if self._spot_checks.audit_is_due:
            step = self._bad_step(seen, "forward", spot_checks.DISAGREEMENT)
            self._spot_checks.audit(step.recorded, step.symptom)


def _random_mark(environment: dict[str, Any]) -> str:
    """These frameworks draw other numbers on each kind of device, so a run on a card matches no run on the CPU."""
    cards = [card["name"] for card in environment.get("devices", ()) if card["device"].startswith("cuda")]
    return hashlib.sha256(repr((random.getstate(), np.random.get_state(), cards)).encode()).hexdigest()[:16]
