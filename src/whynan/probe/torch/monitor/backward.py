"""Follow each loss and each backward pass, and hand what they show to the core."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from ...core.detect.harm import BAD_GRADIENT, Observation
from ...core.record.history import Reading
from ...core.session import STEPS_MARKED, Session
from ...core.trace.origin import ALLOCATIONS
from ...core.triage import BadStep
from ..base import devices, engines, global_state, internals, measure
from ..base.distributed_internals import is_split
from ..base.summaries import dtype_name
from ..detect import readings
from ..detect.bad_gradients import BadGradients
from ..detect.taken_gradients import TakenGradients
from ..heal.joint_step import JointLiveStep
from ..heal.live_step import TorchLiveStep, warn_other_ranks
from ..record.calls import Call, Link, modules_of, site_key, with_ancestors
from ..record.dataloader import Loaders
from ..record.loss_scales import LossScales, inherits_an_overflow
from ..record.optimizers import Optimizers
from ..record.pipeline import PipelineStep
from ..record.step import Step, program_for
from ..record.tape import Tape
from ..replay import sharding
from ..stop.checkpoints import Checkpoints
from .bad_steps import BadSteps
from .buffers import BufferWatch
from .cuda_graphs import GraphWatch
from .evaluation import EvaluationWatch
from .past import PastWatch
from .pipelines import PipelineWatch
from .spikes import SpotChecks
from .updates import UpdateWatch


class Watch:
    def __init__(self, session: Session, tape: Tape, guarded: Callable[..., Any]) -> None:
        self._guarded = guarded
        self.session = session
        self.tape = tape
        self.optimizers = Optimizers()
        self.restart()

    def restart(self) -> None:
        self.bad_steps = BadSteps(self.session, self.tape, self.optimizers, self._guarded)
        self.spot_checks = SpotChecks(self.session, self.tape, self.bad_steps.make)
        self._triage = self.bad_steps.triage
        self.updates = UpdateWatch(self.bad_steps, self.spot_checks)
        self.checkpoints = Checkpoints(self.session, self.bad_steps.models, self.optimizers)
        self._scales = LossScales()
        self._engine: weakref.ref[Any] | None = None
        self._taken: TakenGradients | None = None
        # The call that made a bad loss which the script has looked at, and has not yet differentiated.
        self._inspected_bad: int | None = None
        self._buffers = BufferWatch(self.bad_steps)
        self.past, self._evaluation = PastWatch(self.bad_steps), EvaluationWatch(self.bad_steps)
        self.tape.on_inference, self.tape.on_bad_number = self._model_called, self._evaluation.bad_number_read
        self.session.rewind.after_rollback = self.updates.rolled_back
        self.graphs = GraphWatch(self.bad_steps)
        self.loaders = Loaders(self.tape, self._guarded, self.session.ends_at_a_finding)
        self.loss_sites: set[Any] = set()
        self._scaling: tuple[Any, Tensor] | None = None
        self.last_inspected: int | None = None
        self.tape.on_inspection = self.loss_inspected
        self._is_reduced = False
        # Under healing: the step in its backward pass, and a bad loss that awaits one.
        self._live: TorchLiveStep | JointLiveStep | None = None
        self._doubted_loss: tuple[Link, Tensor] | None = None
        self.pipelines = PipelineWatch(self.updates, self._after_schedule)
        # The bad pass of an accumulation that the other ranks will see only when it is reduced.
        self._unshared: BadStep | None = None
        self._is_split = False
        self.tape.keeps_outputs = self.session.healer is not None

    def release(self) -> None:
        self.optimizers = Optimizers()
        self.restart()

    def _model_called(self, call: Call, result: Any) -> None:
        self._buffers.model_called(call, result)
        self._evaluation.model_called(call, result)

    def report_doubted_loss(self) -> None:
        """Under healing or sharding, a bad loss waits for its backward pass. This one never had any."""
        doubted, self._doubted_loss = self._doubted_loss, None
        if doubted is not None and doubted[0].call is not None:
            self.report_loss(*doubted)
            self.session.set_finding_aside()

    def loss_scaled(self, scaler: Any, loss: Any) -> None:
        if isinstance(loss, Tensor) and scaler.is_enabled():
            self._scaling, self.bad_steps.models.scaler = (scaler, loss), weakref.ref(scaler)

    def before_backward(self, roots: Sequence[Any], seeds: Sequence[Any]) -> Step | None:
        scaling, self._scaling = self._scaling, None
        if (
            self.pipelines.step is not None
            or not roots
            or not all(map(_has_values, roots))
            or any(map(self._is_unwritten, seeds))
        ):
            return None
        if (bad := self.bad_steps.bad_gradients) is not None and bad.are_gone:
            self.bad_steps.settle_gradients()
            self._triage.update_skipped(self.optimizers.key_of(bad.weight))
        differentiated = roots[0]
        if scaling is not None and scaling[1].numel() == 1 and internals.node_of(scaling[1]) is not None:
            roots, seeds = [scaling[1]], [None]
        self.bad_steps.join_job()
        step = Step(self.tape, self.optimizers, roots, seeds)
        if scaling is None:
            step.take_out_scale(self._scales)
        else:
            step.scale = internals.scale_of(scaling[0])
        if self._inspected_bad is not None:
            self._count_skipped_loss(step)
        engine = sharding.deepspeed_engine(step.calls)
        self._engine = engine and weakref.ref(engine)
        self._taken = engine and TakenGradients(step.leaves, self._guarded)
        self._is_reduced = self.bad_steps.own_gradients is not None and self.bad_steps.own_gradients.expect(
            step, differentiated
        )
        is_in_job = self.session.rank is not None
        self._is_split = step.is_sharded or (is_in_job and (bool(engine) or any(map(is_split, step.leaves))))
        if self._doubted_loss is not None and self._doubted_loss[0].call in step.calls:
            self._doubted_loss = None
        self.report_doubted_loss()
        if self.session.healer is not None and self._is_split:
            holders = (
                step.leaves if engine else engines.flat_weights(modules_of(step.calls)) or self.optimizers.weights()
            )
            self._live = JointLiveStep(step, self.updates.skipped, holders, engine)
            warn_other_ranks(differentiated)
        elif self.session.healer is not None:
            self._live = TorchLiveStep(step, self.updates.skipped)
            if self._live.is_shared:
                warn_other_ranks(differentiated)
        return step

    def _after_schedule(self, step: PipelineStep, live: JointLiveStep | None) -> None:
        self._is_reduced = self._is_split = True
        self._live = live
        self.after_backward(step, None, False)

    def _is_unwritten(self, seed: Any) -> bool:
        """The warm-up before a CUDA graph is captured starts from such memory, and throws its gradients away."""
        writer = self.tape.recent_calls.writer_of(seed) if type(seed) is Tensor and seed.numel() > 1 else None
        return writer is not None and writer[0] in ALLOCATIONS

    def _count_skipped_loss(self, step: Step | None) -> None:
        order, self._inspected_bad = self._inspected_bad, None
        if step is None or all(call.order != order for call in step.calls):
            self._triage.update_skipped(self.optimizers.key_of(None))

    def backward_raised(self, step: Step, error: BaseException) -> None:
        self.bad_steps.late.settle()
        if self._taken is not None:
            self._taken.norms()
        self.session.stopping.stop_if_others_have()
        if "nan values" in str(error):  # anomaly detection
            self._triage.pending = self.bad_steps.make(step.program(self.tape), "backward", BAD_GRADIENT, step.where)

    def after_backward(self, step: Step, returned: Sequence[Any] | None, keeps_graph: bool) -> None:
        reading, late = self._begin_reading(step, returned), self.bad_steps.late
        if late.count_pass() and not (returned or keeps_graph) and self._may_wait(step):
            step.check_later()
            conclude = partial(self._conclude, step, reading, None, False, self.tape.next_order())
            late.add(reading.measurement, conclude, step.bytes_held(), is_pass=True)
            return
        if late:
            late.settle(reading.measurement)
        self._conclude(step, reading, returned, keeps_graph)

    def _may_wait(self, step: Step) -> bool:
        """Until the update, the weights stay those that the pass saw. Ranks have to meet at a bad pass at once."""
        is_alone = self.session.rank is None and self._engine is None and not step.is_inside_a_call
        if not (is_alone and step.leaves and self.optimizers) or step.leaves[0].is_cpu:
            return False
        return self.bad_steps.may_check_late and self.bad_steps.late.has_room(step.bytes_held())

    def _conclude(
        self, step: Step, reading: readings.Reading, returned: Any, keeps_graph: bool, ended_at: int | None = None
    ) -> None:
        session, number, bad_steps = self.session, self.session.steps, self.bad_steps
        read = reading.numbers(self._is_reduced)
        if isinstance(step, PipelineStep):
            step.has_bad_gradients = not math.isfinite((read.own_norm or 0) if reading.has_own else read.gradient_norm)
        is_bad = not read.is_sound
        if is_bad and not read.loss_scale:
            self.optimizers.measure_all()  # L-BFGS moves the weights between the calls of its closure
        weight_norm, corrupted_weights = self.updates.weigh(step)
        if number < STEPS_MARKED:
            self._describe_run(step)
        rate = self.optimizers.learning_rate()
        session.add_step(Reading(number, read.loss, read.gradient_norm, weight_norm, rate), read.own_norm)
        self.past.add(step, read, number, rate, objective := step.objective)
        self._evaluation.forget()
        self.checkpoints.step_taken()
        self.updates.keep_state(step, read.gradient_norm, is_bad or read.has_bad_buffer)
        if corrupted_weights:
            self.updates.weights_corrupted_by_hand(corrupted_weights[0], step.where, number - 1)
        live, self._live = self._live, None
        if (
            live is not None
            and not returned
            and (isinstance(live, JointLiveStep) or live.is_ddp or not self._is_reduced)
        ):
            live.loss_scale, session.live = read.loss_scale, live
        self._judge(step, read, number)
        if read.has_bad_buffer:
            self._buffers.examine(step, number)
        if bad_steps.bad_gradients and session.has_healed(number):
            bad_steps.bad_gradients = None
        session.live, pending = None, self._triage.pending
        is_own = not keeps_graph and all(
            each is None or each.symptom.step != number for each in (pending, self._unshared)
        )
        is_sound = is_own and not (is_bad or returned or session.has_healed(number))
        if not self.past.keep(step, number, objective, is_sound, self._is_split) and is_own:
            step.forget()
        self.tape.end_step(ended_at)
        session.end_step()

    def _begin_reading(self, step: Step, returned: Sequence[Any] | None) -> readings.Reading:
        if step.is_sharded:
            step.find_shards()
        own = self.bad_steps.own_gradients.take() if self.bad_steps.own_gradients else None
        merged: list[Tensor] = []
        if self._taken is not None and self._engine is not None:
            own = returned = self._taken.norms()
            merged = engines.taken_gradients(self._engine()) or [w.grad for w in step.leaves if w.grad is not None]
            self._taken = None
        return readings.Reading(step, returned, own, self._buffers.to_check(step), merged)

    def _is_held_for_others(self, step: Step, read: readings.Numbers, number: int) -> bool:
        """A replay needs the other ranks' shards, and they stop only once the bad gradients have reached them."""
        if not self._is_split or self.session.finding is not None or (self._unshared is None and read.is_sound):
            return False
        if self._unshared is None and not math.isfinite(read.loss or 0):
            self._unshared = self._bad_step(step, number, "forward", f"the loss was {read.loss}")
            self._unshared.symptom = replace(self._unshared.symptom, loss=read.loss)
        if not all(map(engines.reduces_this_pass, modules_of(step.calls))):
            return True
        unshared, self._unshared = self._unshared, None
        if unshared is None or unshared.symptom.step == number:
            return False
        if isinstance(self.session.live, JointLiveStep):
            self.session.live.can_redo = False
        self._triage.report(unshared)
        return True

    def _judge(self, step: Step, read: readings.Numbers, number: int) -> None:
        session, bad_steps = self.session, self.bad_steps
        if not read.gradients_finite:
            bad_steps.bad_gradients = BadGradients(step.leaves, self._engine and self._engine())
        if self._is_held_for_others(step, read, number):
            return
        # Healing cannot wait for the update: a gradient clip before it must see the corrected gradients.
        can_wait = bool(self.optimizers) and session.live is None
        norm = read.gradient_norm if read.gradients_finite else math.nan
        seen = Observation(read.loss, norm, read.loss_scale, None, None, can_wait, True, self._is_reduced)
        if not self._triage.after_backward(seen, partial(self._bad_step, step, number)):
            return
        if bad_steps.bad_gradients and not bad_steps.bad_gradients.engine:  # an engine may still hold them
            bad_steps.settle_gradients()
        step.add_loss_sites(self.loss_sites)
        if session.finding is None and session.experiments_allowed and not isinstance(step, PipelineStep):
            self.spot_checks.after_sound_step(step, number, read.loss, norm, self._is_reduced)

    def _bad_step(self, step: Step, number: int, phase: str, what: str) -> BadStep:
        program = step.program(self.tape)
        if program is not None and program.stage is not None and program.seeds is None:
            phase, what = "forward", f"the result of stage {program.stage[0]} was not finite"
        made = self.bad_steps.make(program, phase, what, step.where, number)
        if phase == "backward":
            is_half_sum = not self._is_reduced and step.has_infinite_half_sums()
            made.symptom = replace(made.symptom, is_reduced=self._is_reduced, is_half_sum=is_half_sum)
        return made

    def _describe_run(self, step: Step) -> None:
        session = self.session
        session.random_marks.append(global_state.random_mark())
        if not session.steps:
            used = {*global_state.accelerators_met(), *(tensor.device for tensor in (*step.leaves, *step.losses))}
            dtypes = [
                *(leaf.dtype for leaf in step.leaves),
                *(dtype for call in step.calls for _, dtype in call.autocast),
            ]
            narrowest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
            session.environment.update(devices.describe_stack(used), dtype=dtype_name(narrowest))

    def loss_inspected(self, value: Any) -> None:
        """A script that looks at its loss first may never call backward on a bad one."""
        if not isinstance(value, Tensor) or internals.node_of(value) is None or value.dim():
            return
        link = self.tape.link_to(value)
        call = link.call if link else None
        self.last_inspected = call.order if call else None
        if link and call and site_key(call) in self.loss_sites and not measure.is_finite(value):
            paused = self.tape.pause()
            try:
                self._bad_loss_inspected(link, call, value)
            finally:
                self.tape.resume(paused)

    def _bad_loss_inspected(self, link: Link, call: Call, value: Tensor) -> None:
        self.bad_steps.late.settle()
        if self._unshared is not None:
            return
        calls = with_ancestors([call])
        if any(each.order == self._inspected_bad for each in calls) or (
            self._triage.policy.scale and inherits_an_overflow(calls)
        ):
            return
        if self._inspected_bad is not None:
            self._count_skipped_loss(None)
        self._inspected_bad = call.order
        self.bad_steps.models.note(calls, is_bad=self.session.stopping.weights_finite)
        if (self.session.healer is not None or self._is_split) and self.session.finding is None:
            self.report_doubted_loss()
            self._doubted_loss = link, value  # the backward pass can heal it, and brings it to the other ranks
        elif self.session.wants_diagnosis:
            self.report_loss(link, value)
        else:
            self.session.count_bad_step(self.session.steps)

    def report_loss(self, link: Link, loss: Tensor) -> None:
        assert link.call is not None
        number = float(loss.detach())
        bad_step = self.bad_steps.make(
            program_for(self.tape, link), "forward", f"the loss was {number}", link.call.where
        )
        self.bad_steps.triage.report(bad_step, loss=number)


def _has_values(root: Any) -> bool:
    if type(root) is Tensor:
        return not root.is_meta and root.numel() > 0
    return isinstance(root, Tensor) and measure.floats_of(root) is not None
