"""Measure each backward pass and each update, and hand the monitor what it needs to judge them."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Callable

import numpy as np
from megengine import Parameter, Tensor

from ..core.base.locations import Where
from ..core.detect.symptom import Symptom
from ..core.heal.policy import SkippedUpdates
from ..core.session import Session
from ..oplist.base.nodes import CPU
from ..oplist.diagnose.recorded_step import OpListRecordedStep
from ..oplist.monitor import Monitor, StepReading
from ..oplist.stop import saved_copies
from ..oplist.stop.models import Model, Models, Tensors
from .base import internals
from .base.framework import MEGENGINE
from .detect import measure, refusals
from .heal.live_step import MegEngineLiveStep
from .record.tape import Tape
from .replay.optimizers import FirstWeights, Update
from .replay.program import Names
from .replay.steps import Backward, BackwardStep, UpdateStep
from .stop import checkpoints
from .stop.training_state import Parameters

_ERRATIC_BATCH_NORM = (
    "The step has a BatchNorm in eval mode. MegEngine 1.13 now and then gives such a layer's weight a garbage "
    "gradient, which whynan's replays do not repeat. If that weight is being trained, set the layer's `freeze` to True."
)


class Watch:
    def __init__(self, session: Session, tape: Tape, listen: Callable[[bool], object]) -> None:
        """`listen` switches the tape's hook, which is off while any method here runs."""
        self.scaler: Any = None
        # The first inverse of this step that NaN stands in for.
        self.refusal: refusals.Refusal | None = None
        self._session, self._tape, self._listen = session, tape, listen
        self._monitor = Monitor(session, MEGENGINE)
        self._first_weights = FirstWeights()
        self._learning_rate: float | None = None
        self._update_where = Where()
        self._has_noted_trace = False
        self._live: MegEngineLiveStep | None = None
        self._skipped = SkippedUpdates()
        self._unjudged: Callable[[], StepReading] | None = None
        # The last backward pass's weights with their value numbers, until an update is seen.
        self._awaiting_update: list[tuple[Any, int]] = []
        # The same weights' values, by id.
        self._values_before: dict[Hashable, Any] = {}
        self._is_harm_unreported = False
        self.thread = threading.get_ident()
        self.models, self._model = Models(session, self._is_finite), Model()
        self._optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        # Weights that had an infinity under a finite loss.
        self._masks = Tensors()
        # While the running statistics are not finite, these are their last values that were.
        self._earlier_statistics: dict[int, Any] = {}
        self._are_statistics_corrupted = False
        session.stopping.keep_now = self._keep_now

    def _are_sound(self, weights: Sequence[Any], norms: Sequence[float]) -> bool:
        pairs = zip(weights, norms)
        return all(math.isfinite(norm) or (norm == math.inf and id(each) in self._masks) for each, norm in pairs)

    def _is_finite(self, model: Model, earlier: dict[Hashable, Any] | None = None) -> bool:
        weights = list(model.weights.values())
        (norms,) = measure.Norms([(earlier or {}).get(id(each), each) for each in weights]).read()
        return self._are_sound(weights, norms)

    def _state(self, earlier: dict[Hashable, Any] | None = None) -> Parameters:
        statistics = self._earlier_statistics.items() if self._are_statistics_corrupted else ()
        return Parameters(self.models.current, list(self._optimizers), dict([*statistics, *(earlier or {}).items()]))

    def _keep_now(self, earlier: dict[Hashable, Any] | None = None) -> None:
        """An update holds the values that it replaces until it is checked, so a healthy run needs no copy."""
        stopping, models = self._session.stopping, self.models.current
        if models and stopping.weights_finite and all(self._is_finite(model, earlier) for model in models):
            stopping.rescue.keep(partial(self._state, earlier), self._session.updates, is_last_chance=True)

    def before_backward(self, manager: Any, losses: list[Any], seeds: list[Any]) -> Backward:
        self._judge_backward()
        tape = self._tape
        leaves = [tape.ref(tensor) for tensor in internals.attached_to(manager)]
        statistics = [ref for ref in map(tape.ref, tape.statistics.values()) if ref.entry is not None]
        scale = float(self.scaler.scale_factor) if self.scaler is not None else 1.0
        loss = measure.total(losses) if losses else None
        if self._session.healer is not None:
            self._live = MegEngineLiveStep(tape, internals.attached_to(manager), losses, self._skipped)
        refs, factors = [tape.ref(each) for each in losses], self._factors(losses, seeds)
        if self.refusal is not None:
            return Backward(refs, seeds, leaves, statistics, scale, tape.has_gap, math.nan, None, [self.refusal.result])
        return Backward(refs, seeds, leaves, statistics, scale, tape.has_gap, loss, factors)

    def inverse_refused(self, matrices: Any, stand_in: Any) -> None:
        """The whole step says more than its beginning, so this waits for a backward pass if one may come."""
        self.refusal = self.refusal or refusals.Refusal(internals.snapshot(matrices), self._tape.ref(stand_in))
        if not self._tape.is_recording:
            self.explain_refusal()

    def explain_refusal(self) -> None:
        """For one that no backward pass has followed. May raise the stop, and otherwise ends the process."""
        if self.refusal is None:
            return
        with self._ending_in_the_kernel(self.refusal):
            session, site = self._session, self.refusal.site
            backward = Backward([], [], [], [], 1.0, self._tape.has_gap, None, None, [self.refusal.result])
            self.catch_up()
            step = self._record(backward, not session.steps, False)
            symptom = Symptom(session.steps, session.updates, "forward", refusals.WHAT, site, False)
            symptom = replace(symptom, approximate=step.is_approximate, update_site=self._update_where.site)
            diagnose = session.diagnose_fatal if session.wants_fatal_diagnosis else session.diagnose
            diagnose(OpListRecordedStep(MEGENGINE, step, session.updates, site), symptom)

    @contextlib.contextmanager
    def _ending_in_the_kernel(self, refusal: refusals.Refusal) -> Iterator[None]:
        """Unless the step is healed meanwhile, or the run is stopped."""
        session, step = self._session, self._session.steps
        try:
            yield
        except BaseException as error:
            self.refusal = refusal if isinstance(error, Exception) else None
            raise
        self.refusal = None
        if not session.has_healed(step):
            self._keep_now()
            if self.models.current:
                session.stopping.rescue.write(is_last_chance=True)
            session.note("refused", refusals.NOTE)
            session.save(finished=True)
            refusal.run_kernel()

    def _factors(self, losses: list[Any], seeds: list[Any]) -> tuple[float, float] | None:
        if self.scaler is not None or len(losses) != 1:
            return None
        pair = (losses[0], *seeds) if seeds else self._tape.factors_of(losses[0])
        if len(pair) != 2 or not isinstance(pair[1], Tensor) or math.prod(internals.shape_of(pair[1])) != 1:
            return None
        return measure.total(pair[:1]), measure.total(pair[1:])

    def after_backward(self, manager: Any, backward: Backward) -> None:
        session, tape, where = self._session, self._tape, _here()
        weights = internals.attached_to(manager)
        with_gradients = [weight for weight in weights if weight.grad is not None]
        gradients = [weight.grad for weight in with_gradients]
        statistics = [held for held in tape.statistics.values() if tape.ref(held).entry is not None]
        norms, is_first = measure.Norms(gradients, weights, statistics), session.steps == 0
        if is_first:
            self._describe_run(weights)
        self.thread = threading.get_ident()
        # An attack on a model, or a gradient penalty, attaches the batch.
        trained = [each for each in weights if isinstance(each, Parameter)]
        self._model = model = self.models.stepping(trained) if trained else self._model
        model.companions.add(statistics)
        if not self._are_statistics_corrupted:
            self._earlier_statistics = dict(tape.earlier_statistics)
        # A scaler that never changes its scale never skips an update either.
        scale = backward.scale if self.scaler is not None and self.scaler.growth_interval else None

        def see() -> StepReading:
            of_gradients, of_weights, of_statistics = norms.read()
            corrupted = [held for held, norm in zip(statistics, of_statistics) if not math.isfinite(norm)]
            of_gradients = [math.nan] if backward.inverses else of_gradients
            self._are_statistics_corrupted = bool(corrupted) or (self._are_statistics_corrupted and not statistics)
            if math.isfinite(backward.loss or 0) and session.finding is None:
                self._masks.add([each for each, norm in zip(weights, of_weights) if norm == math.inf])
            is_in_place = internals.updates_in_place() and self._are_sound(weights, of_weights)
            return StepReading(
                backward.loss,
                math.hypot(*of_gradients) / (scale or 1) if of_gradients else None,
                math.hypot(*of_weights),
                lambda: where.site,
                lambda by_gradients: self._record(backward, is_first, by_gradients),
                bad_buffer=Names(tape).of_tensor(corrupted[0]) if corrupted else None,
                loss_scale=scale,
                learning_rate=self._learning_rate,
                update_site=lambda: self._update_where.site,
                live=self._live,
                model=model,
                state_before=self._state if is_in_place else None,
                factors=backward.factors,
                event=refusals.WHAT if backward.inverses else None,
                largest_gradient=lambda: Names(tape).of_tensor(with_gradients[int(np.argmax(of_gradients))]),
            )

        self._unjudged = see
        # Under a finite loss, nothing does harm before the update. Waiting for the gradients now would leave the
        # device idle while Python issues the optimizer's ops.
        if self.refusal is not None:
            with self._ending_in_the_kernel(self.refusal):
                self._judge_backward()
        elif is_first or self._live or not math.isfinite(backward.loss or 0) or internals.updates_in_place():
            self._judge_backward()
        self._awaiting_update = [(weight, internals.value_number(weight)) for weight in weights]
        self._values_before = {id(ref.owner): ref.tensor for ref in backward.leaves if ref.owner is not None}
        tape.end_step()
        for gradient in gradients:
            tape.declare_gradient(gradient)

    def _judge_backward(self, keep: Callable[[], None] | None = None) -> None:
        """`keep` needs to know what the pass did to the statistics, and must come before any stop."""
        see, self._unjudged = self._unjudged, None
        seen = see and see()
        if keep is not None:
            keep()
        if seen is not None:
            self._monitor.after_step(seen)

    def _record(self, backward: Backward, is_first: bool, by_gradients: bool) -> BackwardStep:
        step = BackwardStep(self._tape, backward, is_first, self._first_weights)
        if self._live is not None:
            self._live.step = step
        if by_gradients and step.has_erratic_kernel:
            self._session.note("batch_norm", _ERRATIC_BATCH_NORM)
        return step

    def _describe_run(self, weights: list[Any]) -> None:
        devices = sorted({internals.device_name(weight.device) for weight in weights} - {CPU})
        self._monitor.describe_run(devices, np.dtype(weights[0].dtype).name if weights else "float32")

    def before_update(self, optimizer: Any) -> Update | None:
        self.explain_refusal()
        if not self._session.steps:
            return None
        self._optimizers[optimizer] = None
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
        session = self._session
        self._awaiting_update, self._values_before = [], {}
        self._skipped.give_back()
        (norms,) = measure.Norms(update.weights).read()
        bad_steps = (weight for weight, norm in zip(update.weights, norms) if not math.isfinite(norm))
        harmed = next(filter(update.harmed, bad_steps), None) if session.stopping.weights_finite else None
        self._judge_backward(partial(self._keep_now, update.values_before()) if harmed is not None else None)
        if not update.weights:  # a GradScaler took the gradients away
            return
        is_sound = harmed is None and self._are_sound(update.weights, norms)
        is_new = session.finding is None or (harmed is not None and session.wants_fatal_diagnosis)
        if harmed is None or not is_new or self._monitor.triage.pending is not None or internals.updates_in_place():
            has_moved = self._model.has_moved(math.hypot(*(norm for norm in norms if math.isfinite(norm))))
            self._monitor.after_unrecorded_update(is_sound, lambda: self._update_where.site, has_moved)
        else:
            self._blame_update(update, harmed)
            self._monitor.after_update(False)
            session.updates += 1

    def _blame_update(self, update: Update, weight: Any) -> None:
        session, site = self._session, self._update_where.site
        self._listen(True)
        try:
            result = update.record(self._tape, weight)
        finally:
            self._listen(False)
        step = UpdateStep(self._tape, result, session.updates == 0)
        what = "the update left a weight that is not finite"
        symptom = Symptom(session.steps - 1, session.updates, "update", what, site, True, update_site=site)
        session.diagnose(OpListRecordedStep(MEGENGINE, step, session.updates, site), symptom)

    def catch_up(self) -> None:
        """For a step that no optimizer ended. A script may assign to its weights, which changes their numbers."""
        changed = [weight for weight, number in self._awaiting_update if internals.value_number(weight) != number]
        if not changed:
            self._judge_backward()
            return
        before, self._awaiting_update, self._values_before = self._values_before, [], {}
        (norms,) = measure.Norms(changed).read()
        is_sound = self._are_sound(changed, norms)
        self._judge_backward(None if is_sound else partial(self._keep_now, before))
        is_sound = self._are_sound(changed, norms)  # the first step shows which weights are masks
        # The next step can be replayed, and so says more than this update can.
        self._is_harm_unreported = (
            not is_sound and self._monitor.triage.pending is None and self._session.finding is None
        )
        if not self._is_harm_unreported:
            self._monitor.after_update(is_sound, self._model.has_moved(math.hypot(*norms)))
        self._session.updates += 1

    def settle(self) -> None:
        """The script is about to do something with its weights other than train them. May raise the stop."""
        self.explain_refusal()
        self.catch_up()
        if self._is_harm_unreported and self._session.finding is None and not self.models.are_finite():
            self._session.updates -= 1
            self._monitor.after_unrecorded_update(False, lambda: None)
        self._is_harm_unreported = False
        self.models.measure()

    def before_save(self, saved: Any, target: Any) -> None:
        """May raise the stop."""
        arrays = checkpoints.arrays_in(saved)
        holds = partial(checkpoints.holds, Counter(map(checkpoints.size_of, arrays)))
        if self.models.are_suspect and self._are_corrupted(arrays, holds):
            self._session.stopping.before_bad_save(target)
        elif arrays:
            self.models.checkpointed(holds, target)
            if saved_copies.are_wanted(self._session) and threading.get_ident() == self.thread:
                self._examine_copies(arrays)

    def _examine_copies(self, arrays: list[Any]) -> None:
        shapes = list(map(checkpoints.shape_of, arrays))
        for model in self.models.current:
            telling = saved_copies.matrices_of_a_copy(shapes, map(internals.shape_of, model.weights.values()))
            alike = [(shape, each) for shape, each in zip(shapes, arrays) if shape in telling]
            if alike and saved_copies.are_wanted(self._session) and self._is_finite(model):
                named = ((f"an array of shape {list(shape)}", checkpoints.values_of(each)) for shape, each in alike)
                saved_copies.examine(self._session, MEGENGINE, named, _here().site)

    def after_load(self, loaded: Any, target: Any) -> None:
        arrays = checkpoints.arrays_in(loaded)
        holds = partial(checkpoints.holds, Counter(map(checkpoints.size_of, arrays)))
        if arrays and not (self.models.are_suspect and self._are_corrupted(arrays, holds)):
            self.models.checkpointed(holds, target)

    def _are_corrupted(self, arrays: list[Any], holds: Callable[[Model], bool]) -> bool:
        weights = [each for model in filter(holds, self.models.current) for each in model.weights.values()]
        return checkpoints.are_corrupted(arrays, weights, list(self._masks.values()))

    def finish(self) -> None:
        self.settle()
        self._monitor.triage.finish()

    def before_recording(self, manager: Any) -> None:
        self._tape.managers.add(manager)
        if not self._tape.is_recording:
            self.catch_up()
        # Attaching changes the numbers too.
        self._awaiting_update, self._values_before = [], {}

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
