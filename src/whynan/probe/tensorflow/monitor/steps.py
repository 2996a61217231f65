"""Measure each training step, compiled or eager, and hand it to the core's monitor."""

from __future__ import annotations

import math
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from ...core.base.errors import NotRun
from ...core.base.locations import Site
from ...core.session import Session
from ...oplist.base import arrays
from ...oplist.base.nodes import CPU
from ...oplist.diagnose import retrain
from ...oplist.monitor import Monitor, StepReading
from ...oplist.replay.walk import Baseline, Replay
from ...oplist.stop.models import Model, Models, Tensors
from ..base import devices, internals, kernels
from ..base.framework import FRAMEWORK
from ..heal.live_step import ActiveRemedies, EagerLiveStep, GraphLiveStep
from ..record import measure, notes, training
from ..record.functions import Function
from ..record.graph_copies import GraphCopy
from ..record.measure import Readings
from ..record.training import FACTOR, GRADIENTS, LOSS, RATE, SCALE, UNSCALED, WEIGHTS, Training
from ..replay.eager import EagerStep, Recording
from ..replay.graph_step import Call, GraphStep
from ..stop import training_state
from ..stop.checkpoints import Checkpoints
from .updates import Updates

# A gradient whose squares overflow float32 has at least this norm.
_HUGE_NORM = 1.8e19


class _Thread(threading.local):
    recording: Recording | None = None
    open_tapes = 0
    # Tapes that have yet to give their gradients. A persistent one counts until the next step begins.
    unspent_tapes = 0


class Watch:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.monitor = Monitor(session, FRAMEWORK)
        self.thread = _Thread()
        self._remedies = ActiveRemedies()
        for remedy in session.given_remedies:
            self._remedies.add(remedy)
        self._trainings: dict[str, Training | None] = {}
        self._first_values = retrain.FirstState()
        self._weight_norms: weakref.WeakKeyDictionary[Training, float] = weakref.WeakKeyDictionary()
        self.restart()

    def restart(self) -> None:
        self.monitor.restart()
        self.updates = Updates(self.monitor)
        self.models = Models(self.session, training_state.is_finite)
        self.checkpoints = Checkpoints(self.session, self.models)
        # What forward passes write, and its values after the last one that had a finite loss.
        self._buffers = Tensors()
        self._sound_buffers: dict[int, Any] = {}
        self.session.stopping.keep_now = self._keep_now

    def _keep_now(self) -> None:
        if self.models.are_finite() and self.models.current:
            self.session.stopping.rescue.keep(self._state, self.session.updates, is_last_chance=True)

    def _state(self, earlier: Mapping[int, Any] | None = None) -> training_state.Variables:
        return training_state.Variables(self.models.current, {**self._sound_buffers, **(earlier or {})})

    def finish(self) -> None:
        self.updates.check()
        self.monitor.triage.finish()
        self.models.measure()

    @property
    def wants_ops(self) -> bool:
        recording = self.thread.recording
        is_recording = recording is not None and (self.thread.open_tapes > 0 or recording.is_backward)
        return self.session.active and (is_recording or self.updates.wants_ops)

    def op_ran(self, op: str, inputs: Sequence[Any], attrs: Sequence[Any], outputs: Sequence[Any]) -> None:
        recording = self.thread.recording
        if recording is not None and (self.thread.open_tapes or recording.is_backward):
            recording.add(op, inputs, attrs, outputs)
            recording.buffers += self.updates.written_by(op, inputs)
        elif self.updates.wants_ops:
            self.updates.ran(op, inputs)

    def begin_call(self, name: str, inputs: Sequence[Any], attrs: Sequence[Any]) -> Call | None:
        """None unless the function takes a training step."""
        if name not in self._trainings:
            self._meet(name, inputs)
        step = self._trainings[name]
        if step is None or self.thread.open_tapes:
            return None
        self.updates.check()
        call = Call(
            step, inputs, self._remedies.attrs(attrs or ()), devices.name_of(internals.current_device()), {}, {}
        )
        call.before = call.values_now(step.written)
        return call

    def _meet(self, name: str, inputs: Sequence[Any]) -> None:
        function = Function(name)
        self._trainings[name] = (
            Training(function, inputs, self._remedies.edit) if training.is_training_step(function) else None
        )

    def forget(self, name: str) -> None:
        self._trainings.pop(name, None)

    def end_call(self, call: Call) -> None:
        step = call.training
        exposed = zip(step.twin.exposed, call.results[step.outputs :])
        call.taps = {label: each for (label, _), each in exposed if not isinstance(label, Readings)}
        if not self.session.steps:
            self._describe_graph_run(call)
        seen = self._seen_in(call, step.twin, call.results)
        norm_after = seen.weight_norm
        if step.updates_weights:
            seen.weight_norm = self._weight_norms.get(step) if step in self._weight_norms else self._norm_before(call)
        weights = [call.inputs[each.at] for each in step.trained]
        seen.model = model = self.models.stepping(weights) if weights else Model()
        model.companions.add([call.inputs[each.at] for each in step.companions])
        if step.updates_weights:
            self._offer_state_before(call, seen)
        else:
            self._offer_state(seen, model, [call.inputs[each.at] for each in step.companions])
        live = None
        is_dodged = bool(seen.weights_are_sound) and not (seen.weights_moved or seen.bad_buffer or seen.loss_scale)
        is_dodged = is_dodged and not _is_finite(seen)
        # Gradients that were merely returned cannot be taken back.
        if self.session.healer is not None and step.updates_weights and not is_dodged:
            seen.live = live = GraphLiveStep(call, self._remedies, partial(self._seen_in, call))
        had_finding = self.session.finding is not None
        self.monitor.after_step(seen)
        if is_dodged and not had_finding:
            self.session.set_finding_aside()
        if norm_after is not None and math.isfinite(norm_after):
            self._weight_norms[step] = norm_after
        for each in self._trainings.values() if live is not None and live.changes_function else ():
            if each is not None:
                each.twin = each.watched(self._remedies.edit)
        if not step.updates_weights:
            self.updates.expect(model, weights)

    def _norm_before(self, call: Call) -> float | None:
        """At a function's first call. Without it, the history would miss what the first update does."""
        if not self.session.stopping.weights_finite:
            return None
        weights = call.training.weights
        values = {**call.values_now([each for each in weights if not each.is_written]), **call.before}
        return measure.read([], [values[each.at] for each in weights])[1]

    def _offer_state_before(self, call: Call, seen: StepReading) -> None:
        """Every call holds the values that it overwrote, so a healthy run needs no copy."""
        if seen.weights_are_sound is not False or not self.session.stopping.weights_finite:
            return
        if training_state.are_finite([call.before[each.at] for each in call.training.trained]):
            earlier = {internals.number_of(call.inputs[at]): value for at, value in call.before.items()}
            seen.state_before = partial(self._state, earlier)

    def _offer_state(self, seen: StepReading, model: Model, buffers: Sequence[Any]) -> None:
        """For a step whose update is still to come."""
        if buffers:
            model.companions.add(buffers)
            self._buffers.add(buffers)
        if self._buffers and math.isfinite(seen.loss or 0):
            self._sound_buffers = {
                internals.number_of(handle): value for handle, value in training_state.read(self._buffers)
            }
        if self.session.stopping.weights_finite and (_is_finite(seen) or self.models.are_finite()):
            seen.state_before = self._state

    def _seen_in(self, call: Call, copy: GraphCopy, results: Sequence[Any]) -> StepReading:
        """Its weight norm is the one after the call."""
        step = call.training
        readings = measure.readings_in(copy, results[step.outputs :])
        if step.returned_loss is not None:
            readings[LOSS] = [float(results[step.returned_loss])]
        scale = readings.get(SCALE, [None])[0]
        weight_norm = measure.norm_of(readings.get(WEIGHTS, ()))
        if weight_norm == math.inf:
            weight_norm = measure.careful_norm(list(call.values_now(step.weights).values()))
        gradient_norm = measure.norm_of(readings[GRADIENTS]) / (scale or 1) if GRADIENTS in readings else None
        loss = sum(readings[LOSS]) if LOSS in readings else None
        is_survived = not math.isfinite((loss or 0) + (gradient_norm or 0)) and math.isfinite(weight_norm)
        has_moved = is_survived and step.updates_weights and _has_moved(call)
        if gradient_norm == math.inf and scale is None and has_moved:
            gradient_norm = _HUGE_NORM
        is_product = len(readings.get(FACTOR, ())) == len(readings.get(LOSS, ())) > 0
        return StepReading(
            loss=loss,
            gradient_norm=gradient_norm,
            weight_norm=weight_norm,
            site=_users_line,
            record=lambda by_gradients: self._graph_step(call, by_gradients),
            weights_are_sound=math.isfinite(weight_norm) if step.updates_weights else None,
            bad_buffer=next((each.name for each in step.statistics if not math.isfinite(readings[each][0])), None),
            loss_scale=scale,
            learning_rate=readings.get(RATE, [None])[0],
            update_site=lambda: step.update_site or self.updates.where.site,
            weights_moved=has_moved,
            factors=(sum(readings[UNSCALED]), readings[FACTOR][0]) if is_product else None,
        )

    def _graph_step(self, call: Call, by_gradients: bool) -> GraphStep:
        return GraphStep(call, by_gradients, self.session.steps <= 1, self._first_values)

    def _describe_graph_run(self, call: Call) -> None:
        self.monitor.describe_run(call.training.devices_used(call.device), call.training.narrowest_dtype())
        size = sum(value.shape.num_elements() * value.dtype.size for value in call.before.values())
        values = ((internals.number_of(call.inputs[at]), kernels.to_data(value)) for at, value in call.before.items())
        if self.session.experiments_allowed and call.training.updates_weights:
            self._first_values = retrain.FirstState(values, size)

    def call_raised(self, call: Call, error: Any) -> None:
        """The script may check its own numbers, and die of what it finds."""
        if isinstance(error, tf.errors.InvalidArgumentError) and self.session.finding is None:
            try:
                ending = self._graph_step(call, True).walk(Replay(Baseline(), math.inf))
            except NotRun:
                return
            loss, norm = (arrays.norm(cell.data for cell in part) for part in (ending.losses, ending.gradients))
            if not math.isfinite(loss + norm):
                seen = StepReading(loss, norm, None, _users_line, lambda _: self._graph_step(call, True), loss_scale=1)
                self.monitor.after_step(seen)

    def before_tape(self) -> None:
        """May raise the stop, which must not leave the tape open."""
        if not self.thread.open_tapes:
            self.updates.check()

    def tape_opened(self) -> None:
        thread = self.thread
        if not thread.open_tapes:
            thread.recording, thread.unspent_tapes = Recording(), 0
        thread.open_tapes += 1
        thread.unspent_tapes += 1

    def tape_closed(self) -> None:
        self.thread.open_tapes = max(self.thread.open_tapes - 1, 0)

    def before_gradient(self) -> None:
        recording = self.thread.recording
        if recording is not None:
            recording.is_backward, recording.search_from = True, len(recording.entries) - 1

    def after_gradient(self, targets: Any, sources: Any, results: Any, is_persistent: bool) -> Any:
        """Returns other results for the script, if the step was healed."""
        thread, recording = self.thread, self.thread.recording or Recording()
        recording.is_backward = False
        thread.unspent_tapes -= not is_persistent
        if thread.unspent_tapes <= 0 and not thread.open_tapes:
            thread.recording = None
        weights, gradients = trained(sources, results)
        losses = [each for each in tf.nest.flatten(targets) if isinstance(each, tf.Tensor)]
        if not gradients or not losses:
            return None
        *losses, scale = recording.scalings.get(internals.number_of(losses[0])) or (*losses, None)
        self.updates.check()
        loss, norm = measure.read(losses, gradients)
        scale, weights = (
            scale if scale is None else float(scale),
            [p for w in weights for p in training.components_of(w)],
        )
        if not self.session.steps:
            self._describe_eager_run(recording, gradients)

        def record(_: bool) -> EagerStep:
            return EagerStep(recording, losses, gradients, weights, self.session.steps <= 1)

        seen = StepReading(loss, norm / (scale or 1), self.updates.weight_norm, _users_line, record, loss_scale=scale)
        seen.update_site = lambda: self.updates.where.site
        seen.live = live = EagerLiveStep(gradients) if self.session.healer else None
        seen.factors = recording.factors_of(losses[0]) if len(losses) == 1 else None
        seen.shares_update = recording.model is not None and self.updates.is_awaiting
        handles = [weight.handle for weight in weights if weight.dtype.is_floating]
        if not self.session.steps:
            seen.weight_norm = measure.read([], training_state.values_now(handles))[1]
        seen.largest_gradient = partial(_with_largest_gradient, *trained(sources, results))
        seen.model = recording.model = self.models.stepping(handles, recording.model if seen.shares_update else None)
        buffers = (each for each in recording.buffers if id(each) not in recording.model.weights)
        self._offer_state(seen, recording.model, list(filter(internals.holds_numbers, buffers)))
        self.monitor.after_step(seen)
        is_healed = live is not None and self.session.has_healed(self.session.steps - 1)
        is_undone = live is not None and is_healed and live.is_skipped
        self.updates.expect(recording.model, handles, is_undone, seen.shares_update)
        return _with_gradients(results, gradients, live.gradients) if live is not None and is_healed else None

    def _describe_eager_run(self, recording: Recording, gradients: Sequence[Any]) -> None:
        used = {devices.name_of(each.device) for each in (*recording.entries, *gradients)}
        dtypes = {
            tf.as_dtype(value).name
            for each in recording.entries
            for name, value in zip(each.attrs, each.attrs[1:])
            if name == "T"
        }
        self.monitor.describe_run(
            sorted(used - {CPU}), next((d for d in ("bfloat16", "float16") if d in dtypes), "float32")
        )


def _is_finite(seen: StepReading) -> bool:
    return math.isfinite((seen.loss or 0) + (seen.gradient_norm or 0))


def _with_largest_gradient(weights: Sequence[Any], gradients: Sequence[Any]) -> str:
    norms = [measure.careful_norm([gradient]) for gradient in gradients]
    return training.name_of(training.components_of(weights[norms.index(max(norms))])[0])


def _has_moved(call: Call) -> bool:
    trained = call.training.trained
    before, after = [call.before[each.at] for each in trained], list(call.values_now(trained).values())
    return measure.read([], before) != measure.read([], after)


def trained(sources: Any, results: Any) -> tuple[list[Any], list[Any]]:
    """The weights among a tape's sources that got a gradient, and those gradients."""
    pairs = zip(tf.nest.flatten(sources), tf.nest.flatten(results))
    kept = [(weight, getattr(each, "values", each)) for weight, each in pairs if getattr(weight, "trainable", False)]
    kept = [(weight, gradient) for weight, gradient in kept if gradient is not None and gradient.dtype.is_floating]
    return [weight for weight, _ in kept], [gradient for _, gradient in kept]


def _with_gradients(results: Any, old: Sequence[Any], new: Sequence[Any]) -> Any:
    replacements = dict(zip(map(id, old), new))

    def replaced(result: Any) -> Any:
        if isinstance(result, tf.IndexedSlices):
            return tf.IndexedSlices(replaced(result.values), result.indices, result.dense_shape)
        return replacements.get(id(result), result)

    return tf.nest.map_structure(replaced, results)


def note_gradient_in_graph(targets: Any, sources: Any, results: Any, version_before: int) -> None:
    _, gradients = trained(sources, results)
    if gradients:
        notes.current().differentiated(tf.nest.flatten(targets), gradients, version_before)


def _users_line() -> Site | None:
    return internals.LOCATOR.locate(sys._getframe(1)).site
