"""Check each loss and each backward pass, and decide when a NaN or Inf is harmful."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Callable, Optional, Tuple

import torch
from torch import Tensor

from ..core.history import Reading
from ..core.session import STEPS_MARKED, Session
from . import ambient, devices, internals, measure
from .buffer_watch import BufferWatch
from .calls import Link
from .graphs import GraphWatch
from .loaders import Loaders
from .optimizers import Optimizers
from .patient import TorchPatient
from .scrutiny import Scrutiny
from .step import Step, program_for, site_key
from .summaries import dtype_name
from .suspects import Suspects
from .tape import Tape
from .update_watch import UpdateWatch

# The loss, the gradient norm, this rank's own norm, the loss scale (0 for none), and whether a buffer is not finite.
_Numbers = Tuple[Optional[float], float, Optional[float], float, bool]


class Watch:
    def __init__(self, session: Session, tape: Tape, guarded: Callable[..., Any]) -> None:
        self._guarded = guarded
        self.session = session
        self.tape = tape
        self.optimizers = Optimizers()
        self.restart()

    def restart(self) -> None:
        self.suspects = Suspects(self.session, self.tape, self.optimizers, self._guarded)
        self.scrutiny = Scrutiny(self.session, self.tape, self.suspects.make)
        self.updates = UpdateWatch(self.suspects, self.scrutiny)
        self._buffers = BufferWatch(self.suspects)
        self.graphs = GraphWatch(self.suspects)
        self.loaders = Loaders(self.tape, self._guarded)
        self.loss_sites: set[Any] = set()
        self._scaling: tuple[Any, Tensor] | None = None
        self.last_inspected: int | None = None
        self.tape.on_inspection = self.loss_inspected
        self._is_reduced = False
        # Under healing: the step in its backward pass, and a bad loss that awaits one.
        self._patient: TorchPatient | None = None
        self._doubted_loss: tuple[Link, Tensor] | None = None
        self.tape.keeps_outputs = self.session.healer is not None

    def release(self) -> None:
        self.optimizers = Optimizers()
        self.restart()

    def report_doubted_loss(self) -> None:
        """Under healing, a bad loss waits for its backward pass. This one never had any."""
        doubted, self._doubted_loss = self._doubted_loss, None
        if doubted is not None and doubted[0].call is not None:
            self.report_loss(*doubted)

    def loss_scaled(self, scaler: Any, loss: Any) -> None:
        if isinstance(loss, Tensor) and scaler.is_enabled():
            self._scaling = (scaler, loss)

    def before_backward(self, roots: Sequence[Any], seeds: Sequence[Any]) -> tuple[Step, Any] | None:
        scaling, self._scaling = self._scaling, None
        if not roots or not all(map(_has_values, roots)):
            return None
        differentiated = roots[0]
        if scaling is not None and scaling[1].numel() == 1 and internals.node_of(scaling[1]) is not None:
            roots, seeds = [scaling[1]], [None]
        self.suspects.join_job()
        step = Step(self.tape, self.optimizers, roots, seeds)
        self._is_reduced = self.suspects.own_gradients is not None and self.suspects.own_gradients.expect(
            step, differentiated
        )
        if self.session.healer is not None:
            if self._doubted_loss is not None and self._doubted_loss[0].call in step.calls:
                self._doubted_loss = None
            self.report_doubted_loss()
            self._patient = TorchPatient(step, self.updates.skipped)
            self._patient.warn_other_ranks(differentiated)
        return step, scaling and scaling[0]

    def backward_raised(self, step: Step, error: BaseException) -> None:
        if "nan values" in str(error):  # anomaly detection
            self.suspects.pending = self.suspects.make(
                step.program(self.tape), "backward", "a gradient was not finite", step.where
            )

    def after_backward(self, step: Step, scaler: Any, returned: Sequence[Any] | None, keeps_graph: bool) -> None:
        session, number = self.session, self.session.steps
        loss, gradient_norm, own_norm, loss_scale, has_bad_buffer = self._read(step, scaler, returned)
        if not math.isfinite((loss or 0) + gradient_norm) and not loss_scale:
            self.optimizers.measure_all()  # L-BFGS moves the weights between the calls of its closure
        weight_norm, spoiled_weights = self.updates.weigh(step)
        if number < STEPS_MARKED:
            self._describe_run(step)
        session.add_step(Reading(number, loss, gradient_norm, weight_norm, self.optimizers.learning_rate()), own_norm)

        if self.optimizers.any_may_earn_leeway:
            self.updates.gradients_checked(step, math.inf if returned or loss_scale else gradient_norm)
        if spoiled_weights:
            self.updates.weights_spoiled_by_hand(spoiled_weights[0], step.where, number - 1)
        if self._patient is not None:
            patient, self._patient = self._patient, None
            if not returned and not step.is_sharded and (patient.is_ddp or not self._is_reduced):
                patient.loss_scale, session.patient = loss_scale or None, patient
        if loss is not None and not math.isfinite(loss):
            suspect = self.suspects.make(step.program(self.tape), "forward", f"the loss was {loss}", step.where, number)
            self.suspects.report(suspect, loss=loss, can_recover=math.isfinite(gradient_norm))
        elif not math.isfinite(gradient_norm) or (step.is_sharded and math.isnan(own_norm or 0)):
            self._bad_gradients(step, number, loss, loss_scale)
        else:
            self.suspects.gradients_sound()
            step.add_loss_sites(self.loss_sites)
            if session.finding is None and session.experiments_allowed:
                self.scrutiny.after_sound_step(step, number, loss, gradient_norm, self._is_reduced)
        if has_bad_buffer:
            self._buffers.examine(step, number)
        session.patient = None
        if not keeps_graph and (self.suspects.pending is None or self.suspects.pending.sighting.step != number):
            step.forget()
        self.tape.end_step()
        session.end_step()

    def _read(self, step: Step, scaler: Any, returned: Sequence[Any] | None) -> _Numbers:
        """All that the step needs from the device, at one synchronisation."""
        if step.is_sharded:
            step.find_shards()
        own = self.suspects.own_gradients.take() if self.suspects.own_gradients else None
        if returned:
            gradients = [gradient for gradient in returned if gradient is not None]
        else:
            gradients = [gradient for leaf in step.leaves if (gradient := leaf.grad) is not None]
        buffers = self._buffers.to_check(step)
        scale = None if scaler is None else internals.scale_of(scaler)
        if scale is None and own is None and not buffers:
            values, norms = measure.read(step.losses, gradients)
            norm = math.hypot(*norms)
            return sum(values) if values else None, norm, None if self._is_reduced else norm, 0.0, False
        scalars = step.losses if scale is None else [*step.losses, scale]
        values, norms = measure.read(scalars, [*gradients, *buffers, *(own or ())])
        loss_scale = 0.0 if scale is None else values.pop() or 1.0
        norm = measure.total(norms[: len(gradients)])
        own_norm = None if self._is_reduced else norm
        if own is not None:
            own_norm = measure.total(norms[len(gradients) + len(buffers) :])
            # The squares of a huge, finite gradient overflow. Only a replay can tell that from an infinite one.
            own_norm = None if own_norm == math.inf and not step.is_sharded else own_norm
        has_bad_buffer = not math.isfinite(sum(norms[len(gradients) :][: len(buffers)]))
        return sum(values) if values else None, norm / (loss_scale or 1.0), own_norm, loss_scale, has_bad_buffer

    def _describe_run(self, step: Step) -> None:
        session = self.session
        session.random_marks.append(ambient.random_mark())
        if not session.steps:
            used = {*ambient.accelerators_met(), *(tensor.device for tensor in (*step.leaves, *step.losses))}
            dtypes = [
                *(leaf.dtype for leaf in step.leaves),
                *(dtype for call in step.calls for _, dtype in call.autocast),
            ]
            narrowest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
            session.environment.update(devices.describe_stack(used), dtype=dtype_name(narrowest))

    def _bad_gradients(self, step: Step, number: int, loss: float | None, loss_scale: float) -> None:
        suspect = self.suspects.make(
            step.program(self.tape), "backward", "a gradient was not finite", step.where, number
        )
        is_half_sum = not self._is_reduced and step.has_infinite_half_sums()
        suspect.sighting = replace(suspect.sighting, loss=loss, is_reduced=self._is_reduced, is_half_sum=is_half_sum)
        # Healing cannot wait for the update: a gradient clip before it must see the corrected gradients.
        if not loss_scale and (not self.optimizers or self.session.patient is not None):
            self.suspects.report(suspect)
            return
        due = self.suspects.overflows.is_worth_testing(number, under_scaler=bool(loss_scale))
        # No replay on one rank shows a bad link, or a sharded model. A scale that has sunk below 1 does.
        is_hopeless = due and self._is_reduced and 0 < loss_scale < 1
        fails = due and self.session.experiments_allowed and suspect.lab.fails_at_any_loss_scale()
        if fails or is_hopeless or self.suspects.is_summoned(wait=not loss_scale and self.suspects.pending is None):
            self.suspects.report(suspect if loss_scale else self.suspects.pending or suspect)
        elif loss_scale:
            self.session.skipped_steps += 1
        elif self.suspects.pending is None:
            self.suspects.pending = suspect

    def loss_inspected(self, value: Any) -> None:
        """A script that looks at its loss first may never call backward on a bad one."""
        if not isinstance(value, Tensor) or internals.node_of(value) is None or value.dim():
            return
        link = self.tape.link_to(value)
        call = link.call if link else None
        self.last_inspected = call.order if call else None
        if link and call and site_key(call) in self.loss_sites and not measure.is_finite(value):
            if self.session.healer is not None and self._doubted_loss is None:
                self._doubted_loss = link, value  # the backward pass can heal it, if the script gets that far
                return
            if self._doubted_loss is not None and self._doubted_loss[1] is value:
                return
            paused = self.tape.pause()
            try:
                self.report_loss(*(self._doubted_loss or (link, value)))
            finally:
                self.tape.resume(paused)

    def report_loss(self, link: Link, loss: Tensor) -> None:
        assert link.call is not None
        number = float(loss.detach())
        suspect = self.suspects.make(program_for(self.tape, link), "forward", f"the loss was {number}", link.call.where)
        self.suspects.report(suspect, loss=number)


def _has_values(root: Any) -> bool:
    if type(root) is Tensor:
        return not root.is_meta and root.numel() > 0
    return isinstance(root, Tensor) and measure.floats_of(root) is not None
