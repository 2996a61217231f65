"""Measure each training step, and hand it to the core's monitor once its numbers are needed."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from ..core.base.errors import NotRun
from ..core.base.stop_policy import NEVER
from ..core.detect.harm import LONGEST_ROUTINE_STREAK
from ..core.replay.changes import AsItWas
from ..core.session import Session
from ..oplist.base.nodes import CPU
from ..oplist.diagnose import retrain
from ..oplist.diagnose.recorded_step import OpListRecordedStep
from ..oplist.monitor import Monitor, StepReading
from ..oplist.stop import saved_copies
from .base import devices, internals
from .base.framework import FRAMEWORK
from .detect import measure
from .detect.measure import Measurement, Numbers
from .detect.models import Model, Models
from .heal.live_step import JaxLiveStep
from .record.call import Call
from .replay.step import JaxStep
from .stop.checkpoints import Checkpoints
from .stop.training_state import HeldState, Snapshots


class _Unread(NamedTuple):
    call: Call
    model: Model
    measurement: Measurement


class Watch:
    def __init__(self, session: Session) -> None:
        self.session, self.monitor = session, Monitor(session, FRAMEWORK)
        self.models = Models()
        self.checkpoints = Checkpoints(session, self.models)
        # The thread whose step has yet to be read. Meanwhile it can fetch its next batch.
        self.waiting_thread: int | None = None
        # The last step was bad, so the script may hold bad weights that no step has shown yet.
        self.is_wary = False
        self._unread: _Unread | None = None
        self._snapshots = Snapshots(session.settings.run_folder)
        self._first_state: retrain.State = {}
        self._last_model: Model | None = None
        self._stepped: weakref.WeakSet[Model] = weakref.WeakSet()
        # While a step is being read: one whose arguments are finite.
        self._sound_call: Call | None = None
        # By their keys in the rescue file: the arrays that came of the last bad step.
        self._live: list[tuple[str, weakref.ref[Any]]] = []
        self._live_model: Model | None = None
        session.stopping.keep_now = self._keep_now

    def before_step(self, call: Call) -> Model:
        self.settle(call)
        model, session = self.models.training_in(call), self.session
        if call.plan.loses_arguments:
            is_fresh = math.isfinite(model.norm) and self._snapshots.take_if_due(call, model, session.updates)
            if snapshot := self._snapshots.of(model):
                call.recall, call.recalls_earlier_state = snapshot.recall, not is_fresh
        if not session.steps:
            self._keep_first_state(call)
        call.copy_what_is_donated()
        return model

    def step_dispatched(self, call: Call, model: Model, is_final: bool) -> None:
        """`is_final`: the step is read now, since the script cannot discard it or must not be waited for."""
        self.settle()
        session, measurement = self.session, Measurement(call)
        call.devices = measurement.devices
        self.models.note_result(model, call)
        self._unread, self.waiting_thread = _Unread(call, model, measurement), threading.get_ident()
        if call.plan.loses_arguments:
            call.result = None  # the script may free it before its next step
        # A stop that is raised now leaves the script its arguments, and none of the results.
        may_heal = session.healer and not call.plan.loses_arguments
        if session.settings.steps or may_heal or (is_final and not call.plan.donated):
            self.settle()
        elif call.plan.is_heavy or not session.steps:
            numbers = measurement.read()
            may_raise = not numbers.are_sound or numbers.weight_norm == model.norm
            if not (may_raise and (math.isfinite(model.norm) or call.plan.donated)):
                self.settle()

    def before_files_change(self) -> None:
        """A step is read late, but before the script can write its weights over a checkpoint."""
        if self._unread is not None and self.waiting_thread == threading.get_ident():
            call, model, measurement = self._unread
            is_spoiling = math.isfinite(model.norm) and not math.isfinite(measurement.read().weight_norm)
            if is_spoiling and call.layout.new_weights and call.is_still_held():
                self.is_wary = True  # the next step will show whether the script took the new weights
            else:
                self.settle()
        stopping = self.session.stopping
        if (self.is_wary or stopping.guards_saves) and stopping.policy.mode != NEVER:
            stopping.old_checkpoints.switch(True)

    def before_donation(self) -> None:
        """The script's own update is about to consume the weights or the gradients, which a replay would need."""
        if self._unread is not None and not self._unread.call.layout.new_weights:
            self.settle()

    def before_save(self, content: Any, target: Any) -> bool:
        """Whether good weights are being saved. May raise the stop."""
        stopping, weights = self.session.stopping, self.checkpoints.weights_in(content)
        if not weights:
            return False
        is_own_thread = self.waiting_thread == threading.get_ident()
        are_finite = all(map(measure.is_finite, weights))
        if are_finite or self.checkpoints.are_results_of_a_sweep(weights):
            if is_own_thread:
                self.before_files_change()
            if are_finite:
                stopping.checkpointed(target)
            return True
        if is_own_thread:
            self.settle()
        model = self._last_model
        if self.is_wary and model is not None and model.returned is None and math.isfinite(model.norm):
            model.norm = math.nan  # the update was made outside the step, and this is the first sight of it
            self.monitor.after_update(False)
        # Otherwise they only have the shape of weights, or are those of an earlier trial.
        if stopping.guards_saves or (self._unread and not self._unread.measurement.read().are_sound):
            stopping.before_bad_save(target)
        elif model is not None and self._unread is None and not self.is_wary and saved_copies.are_wanted(self.session):
            self._examine_copies(weights, model)
        return False

    def _examine_copies(self, saved: list[Any], model: Model) -> None:
        """Where the script makes the update itself, only a finite set beside them shows that these are a copy."""
        finite = [each.shape for each in saved if measure.is_finite(each)]
        if model.returned is None and not saved_copies.matrices_of_a_copy(finite, model.shapes):
            return
        telling = saved_copies.matrices_of_a_copy((each.shape for each in saved), model.shapes)
        bad = (each for each in saved if each.shape in telling and not measure.is_finite(each))
        with jax.transfer_guard("allow"):
            local = [each for each in bad if getattr(each, "is_fully_addressable", True)]
            named = ((f"an array of shape {list(each.shape)}", np.asarray(each)) for each in local)
            saved_copies.examine(self.session, FRAMEWORK, named, internals.LOCATOR.here().site)

    def settle(self, upcoming: Call | None = None, is_last: bool = False) -> None:
        if upcoming is not None and self._unread is None and self.is_wary and self._live_model is not None:
            self._follow(self._live_model, upcoming)
        if self._unread is None:
            return
        (call, model, measurement), self._unread, self.waiting_thread = self._unread, None, None
        numbers = measurement.read()
        is_discarded = self._is_discarded(call, model, numbers, upcoming, is_last)
        was_wary, self.is_wary = self.is_wary, not numbers.are_sound
        if was_wary and not self.is_wary and not self.session.stopping.guards_saves:
            self.session.stopping.old_checkpoints.switch(False)
        if self.is_wary:
            self._follow(model, upcoming, None if is_discarded else call)
        starts_finite = math.isfinite(model.norm if call.layout.new_weights else numbers.weight_norm)
        self._sound_call = call if starts_finite else None
        try:
            self._judge(call, model, numbers, is_discarded)
        finally:
            self._sound_call = None

    def _is_discarded(self, call: Call, model: Model, numbers: Numbers, upcoming: Call | None, is_last: bool) -> bool:
        """The step returned bad weights, and the script went on with the old ones."""
        if math.isfinite(numbers.weight_norm) or not (call.layout.new_weights and math.isfinite(model.norm)):
            return False
        if upcoming is not None and upcoming.layout.weight_shapes == model.shapes:
            return model.has_norm(measure.norm_of(upcoming.weights))
        is_over = is_last and not self.session.ends_at_a_finding
        return is_over and (model.discards_bad_steps or (model.is_chained and call.is_still_held()))

    def _judge(self, call: Call, model: Model, numbers: Numbers, is_discarded: bool) -> None:
        session, layout, is_first = self.session, call.layout, not self.session.steps
        weights_are_sound, is_new = math.isfinite(numbers.weight_norm), model not in self._stepped
        if is_first:
            self._describe_run(call)
        if is_new:
            self._begin(model)
        elif not layout.new_weights:
            model.norm, session.updates = numbers.weight_norm, session.steps
            self.monitor.after_update(weights_are_sound)
        self._last_model = model
        is_stuck = bool(layout.new_weights) and self._is_stuck(call, model, numbers)
        record = lru_cache(None)(lambda: self._record(call, is_first, is_stuck))
        norm = model.norm if math.isfinite(model.norm) else None
        seen = StepReading(numbers.loss, numbers.gradient_norm, norm, lambda: call.where.site, lambda _: record())
        seen.model = model
        seen.bad_buffer = None if numbers.statistics_are_finite else "of a running statistic"
        seen.update_site = lambda: record().update_site() if layout.new_weights else None
        seen.live = JaxLiveStep(call) if session.healer and not call.plan.loses_arguments else None
        has_loss = math.isfinite(numbers.loss or 0)
        if is_stuck or (is_discarded and has_loss):
            seen.gradient_norm, seen.weights_are_sound = math.nan, True
            seen.loss_scale = 1.0 if is_stuck else None  # no lower scale is left to wait for
        elif layout.new_weights and not is_discarded and (has_loss or not model.stalled):
            seen.weights_are_sound = weights_are_sound
        model.discards_bad_steps |= is_discarded
        if not numbers.are_sound and not is_discarded and not model.stalled:
            self._keep(call, model, is_last_chance=not weights_are_sound)
        elif not (layout.new_weights or call.plan.has_large_state) and self._sound_call and call.has_state:
            seen.state_before = lambda: self._held(call, model)  # the script's own update may corrupt them
        before, number = model.norm, session.steps
        model.norm = before if is_discarded else numbers.weight_norm
        self.monitor.after_step(seen)
        session.updates -= seen.weights_are_sound is True and (is_stuck or is_discarded)
        if session.has_healed(number):
            self.is_wary = False
            self.models.note_result(model, call)
            model.norm = Measurement(call).read().weight_norm

    def _begin(self, model: Model) -> None:
        stopping = self.session.stopping
        if any(each.shapes == model.shapes for each in self._stepped):
            stopping.rescue.forget()
        self._stepped.add(model)
        stopping.measured(model, True)  # so that it can be told of a checkpoint
        if math.isfinite(model.norm):
            self.checkpoints.first_step_taken(model)

    def _record(self, call: Call, is_first: bool, is_stuck: bool) -> JaxStep:
        step = JaxStep(call, is_first, self._first_state, is_stuck)
        snapshot = self._last_model and self._snapshots.of(self._last_model)
        if step.is_approximate and snapshot and self.session.finding is None:
            text = (
                f"The step's weights were donated, so its replays used those from after {snapshot.updates:,} updates."
            )
            self.session.note("donated", text)
        return step

    def _is_stuck(self, call: Call, model: Model, numbers: Numbers) -> bool:
        """A step that skips its own update, as under `optax.apply_if_finite`, shows only weights that do not move."""
        model.stalled = model.stalled + 1 if numbers.weight_norm == model.norm < math.inf else 0
        model.is_stuck = model.is_stuck and model.stalled > 0
        doublings, rest = divmod(model.stalled, LONGEST_ROUTINE_STREAK)
        is_due = doublings and not rest and not doublings & (doublings - 1) and self.session.experiments_allowed
        if is_due and not model.is_stuck and call.layout.tests_gradients and math.isfinite(numbers.loss or 0):
            recorded = OpListRecordedStep(FRAMEWORK, JaxStep(call, False, {}, True), self.session.updates, None)
            recorded.deadline = time.monotonic() + self.session.settings.budget_seconds
            try:
                model.is_stuck = not recorded.attempt(AsItWas()).finite
            except NotRun:
                model.is_stuck = False
        return model.is_stuck

    def _held(self, call: Call, model: Model) -> HeldState:
        return HeldState(call, lambda: self._live_arrays(model))

    def _keep(self, call: Call, model: Model, is_last_chance: bool) -> None:
        rescue, snapshot = self.session.stopping.rescue, self._snapshots.of(model)
        if self._sound_call is None:
            return
        if call.has_state:
            state = self._held(call, model)
            rescue.keep(lambda: state, self.session.updates, is_last_chance)
            call.recall = state.recall  # the script may donate them to its own update
        elif snapshot is not None:
            rescue.keep(lambda: snapshot, snapshot.updates, True)

    def _keep_now(self) -> None:
        if self._sound_call is not None and self._last_model is not None:
            self._keep(self._sound_call, self._last_model, True)

    def _follow(self, model: Model, upcoming: Call | None, call: Call | None = None) -> None:
        """Note where good weights would have to be put back."""
        found = []
        if upcoming is not None and upcoming.layout.weight_shapes == model.shapes:
            found = list(upcoming.state().items())
        elif call is not None and call.result is not None:
            results, keys = jax.tree_util.tree_leaves(call.result), call.variables.keys
            found = [(keys[source], results[at]) for at, source in call.layout.successors.items() if source in keys]
        self._live_model, self._live = model, [(key, weakref.ref(array)) for key, array in found]

    def _live_arrays(self, model: Model) -> Iterator[tuple[str, Any]]:
        return ((key, array()) for key, array in self._live if model is self._live_model)

    def _describe_run(self, call: Call) -> None:
        used = set(map(devices.name_of, call.devices))
        self.monitor.describe_run(sorted(used - {CPU}), call.weights[0].dtype.name)
        if call.layout.loss is None:
            self.session.note("loss", "The step returns no loss, so only its weights and gradients were checked.")

    def _keep_first_state(self, call: Call) -> None:
        state: dict[int, Any] = {source: call.arguments.arrays[source] for source in call.layout.successors.values()}
        is_local = all(getattr(each, "is_fully_addressable", True) for each in state.values())
        if is_local and sum(each.nbytes for each in state.values()) <= retrain.MOST_BYTES_KEPT:
            with jax.transfer_guard("allow"):
                self._first_state = {at: np.array(each) for at, each in state.items()}

    def finish(self) -> None:
        self.settle(is_last=True)
        if self.monitor.triage.pending is not None:
            step = self.monitor.triage.pending.symptom.step
            self.session.note("unused", f"Gradients were not finite at step {step}, and no later step was seen.")
