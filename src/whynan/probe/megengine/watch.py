"""Measure each backward pass and each update, and hand the monitor what it needs to judge them."""

from __future__ import annotations

import math
import sys
from typing import Any, Callable

import numpy as np

from ..core.healing import SkippedUpdates
from ..core.lab import Sighting
from ..core.oplist.lab import OpListLab
from ..core.oplist.monitor import Monitor, Seen
from ..core.oplist.nodes import CPU
from ..core.session import Session
from ..core.sites import Where
from . import internals, measure
from .framework import MEGENGINE
from .optimizers import FirstWeights, Update
from .patient import MegEnginePatient
from .program import Names
from .steps import Backward, BackwardStep, UpdateStep
from .tape import Tape

# The share of the time budget that one training from the first weights may take.
_RETRAINING_SHARE = 0.2
_ERRATIC_BATCH_NORM = (
    "The step has a BatchNorm in eval mode. MegEngine 1.13 now and then gives such a layer's weight a garbage "
    "gradient, which whynan's replays do not repeat. If that weight is being trained, set the layer's `freeze` to True."
)


class Watch:
    def __init__(self, session: Session, tape: Tape, listen: Callable[[bool], object]) -> None:
        """`listen` switches the tape's hook, which is off while any method here runs."""
        self.scaler: Any = None
        self._session, self._tape, self._listen = session, tape, listen
        self._monitor = Monitor(session, MEGENGINE)
        self._first_weights = FirstWeights()
        self._learning_rate: float | None = None
        self._update_where = Where()
        self._has_noted_trace = False
        self._patient: MegEnginePatient | None = None
        self._skipped = SkippedUpdates()
        self._unjudged: Callable[[], Seen] | None = None
        # The last backward pass's weights with their value numbers, until an update is seen.
        self._awaiting_update: list[tuple[Any, int]] = []

    def before_backward(self, manager: Any, losses: list[Any], seeds: list[Any]) -> Backward:
        self._judge_backward()
        tape = self._tape
        leaves = [tape.ref(tensor) for tensor in internals.attached_to(manager)]
        statistics = [ref for ref in map(tape.ref, tape.statistics.values()) if ref.entry is not None]
        scale = float(self.scaler.scale_factor) if self.scaler is not None else 1.0
        loss = measure.total(losses) if losses else None
        if self._session.healer is not None:
            self._patient = MegEnginePatient(tape, internals.attached_to(manager), losses, self._skipped)
        return Backward([tape.ref(each) for each in losses], seeds, leaves, statistics, scale, tape.has_gap, loss)

    def after_backward(self, manager: Any, backward: Backward) -> None:
        session, tape, where = self._session, self._tape, _here()
        weights = internals.attached_to(manager)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        statistics = [held for held in tape.statistics.values() if tape.ref(held).entry is not None]
        norms, is_first = measure.Norms(gradients, weights, statistics), session.steps == 0
        if is_first:
            self._describe_run(weights)
        # A scaler that never changes its scale never skips an update either.
        scale = backward.scale if self.scaler is not None and self.scaler.growth_interval else None

        def see() -> Seen:
            of_gradients, of_weights, of_statistics = norms.read()
            spoiled = [held for held, norm in zip(statistics, of_statistics) if not math.isfinite(norm)]
            return Seen(
                backward.loss,
                math.hypot(*of_gradients) / (scale or 1) if of_gradients else None,
                math.hypot(*of_weights),
                lambda: where.site,
                lambda by_gradients: self._record(backward, is_first, by_gradients),
                bad_buffer=Names(tape).of_tensor(spoiled[0]) if spoiled else None,
                loss_scale=scale,
                learning_rate=self._learning_rate,
                update_site=lambda: self._update_where.site,
                patient=self._patient,
            )

        self._unjudged = see
        # Under a finite loss, nothing does harm before the update. Waiting for the gradients now would leave the
        # device idle while Python issues the optimizer's ops.
        if is_first or self._patient or not math.isfinite(backward.loss or 0) or internals.updates_in_place():
            self._judge_backward()
        self._awaiting_update = [(weight, internals.value_number(weight)) for weight in weights]
        tape.end_step()
        for gradient in gradients:
            tape.declare_gradient(gradient)

    def _judge_backward(self) -> None:
        see, self._unjudged = self._unjudged, None
        if see is not None:
            self._monitor.after_step(see())

    def _record(self, backward: Backward, is_first: bool, by_gradients: bool) -> BackwardStep:
        seconds = self._session.settings.budget_seconds * _RETRAINING_SHARE
        step = BackwardStep(self._tape, backward, is_first, self._first_weights, seconds)
        if self._patient is not None:
            self._patient.step = step
        if by_gradients and step.has_erratic_kernel:
            self._session.note("batch_norm", _ERRATIC_BATCH_NORM)
        return step

    def _describe_run(self, weights: list[Any]) -> None:
        devices = sorted({internals.device_name(weight.device) for weight in weights} - {CPU})
        self._monitor.describe_run(devices, np.dtype(weights[0].dtype).name if weights else "float32")

    def before_update(self, optimizer: Any) -> Update | None:
        if not self._session.steps:
            return None
        if self._session.experiments_allowed:
            self._first_weights.keep(optimizer)
        rate = optimizer.param_groups[0].get("lr")
        self._learning_rate, self._update_where = float(rate) if isinstance(rate, (int, float)) else None, _here()
        if not self._tape.is_recording:
            self._tape.release()
        if self._skipped:
            self._skipped.withhold(weight for group in optimizer.param_groups for weight in group["params"])
        return Update(optimizer)

    def after_update(self, update: Update) -> None:
        self._awaiting_update = []
        self._skipped.give_back()
        weight_norms = measure.Norms(update.weights)
        self._judge_backward()
        if not update.weights:  # a GradScaler took the gradients away
            return
        harmed = None
        if self._session.finding is None:
            (norms,) = weight_norms.read()
            suspects = (weight for weight, norm in zip(update.weights, norms) if not math.isfinite(norm))
            harmed = next(filter(update.harmed, suspects), None)
        if harmed is None or self._monitor.pending is not None or internals.updates_in_place():
            self._monitor.after_unrecorded_update(harmed is None, lambda: self._update_where.site)
        else:
            self._blame_update(update, harmed)
            self._session.updates += 1

    def _blame_update(self, update: Update, weight: Any) -> None:
        session, site = self._session, self._update_where.site
        self._listen(True)
        try:
            result = update.record(self._tape, weight)
        finally:
            self._listen(False)
        step = UpdateStep(self._tape, result, session.updates == 0)
        what = "the update left a weight that is not finite"
        sighting = Sighting(session.steps - 1, session.updates, "update", what, site, True, update_site=site)
        session.diagnose(OpListLab(MEGENGINE, step, session.updates, site), sighting)

    def catch_up(self) -> None:
        """For a step that no optimizer ended. A script may assign to its weights, which changes their numbers."""
        self._judge_backward()
        changed = [weight for weight, number in self._awaiting_update if internals.value_number(weight) != number]
        if not changed:
            return
        self._awaiting_update = []
        if self._monitor.pending is not None:
            (norms,) = measure.Norms(changed).read()
            self._monitor.after_update(all(map(math.isfinite, norms)))
        self._session.updates += 1

    def finish(self) -> None:
        self.catch_up()
        self._monitor.finish()

    def before_recording(self, manager: Any) -> None:
        self._tape.managers.add(manager)
        if not self._tape.is_recording:
            self.catch_up()
        # Attaching changes the numbers too.
        self._awaiting_update = []

    def note_trace(self) -> None:
        self._tape.has_gap = True
        if not self._has_noted_trace:
            self._has_noted_trace = True
            self._session.note(
                "trace", "Work inside megengine.jit.trace is not watched. Take the decorator off for that."
            )
            self._session.save()


def _here() -> Where:
    return internals.LOCATOR.locate(sys._getframe())
