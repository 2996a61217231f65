"""Check each step and each update, and decide when a NaN or Inf is harmful."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core import finding, plan
from ..core.facts import Facts
from ..core.history import Reading
from ..core.lab import Sighting
from ..core.overflows import Overflows
from ..core.session import STEPS_MARKED, Session
from ..core.sites import Where
from . import ambient, devices, internals, measure, parallel_internals, update
from .arguments import tensors_in
from .buffers import Buffer, float_buffers
from .calls import Call, Link, with_ancestors
from .lab import Suspect, TorchLab
from .optimizers import Optimizers, weights_of
from .patient import TorchPatient
from .program import Program
from .ranks import OwnGradients, TorchPeers
from .scrutiny import Scrutiny
from .step import Step, program_for, site_key
from .tape import Tape
from .tracer import dtype_name

_MOST_BUFFERS_EXAMINED = 3
# How long, and how often, a rank with bad gradients waits to hear whether another has stopped over them.
_SUMMONS_SECONDS, _MOST_SUMMONS_AWAITED = 1.0, 4


class Watch:
    def __init__(self, session: Session, tape: Tape, guarded: Callable[..., Any]) -> None:
        self._guarded = guarded
        self.session = session
        self.tape = tape
        self.optimizers = Optimizers()
        self.restart()

    def restart(self) -> None:
        # Bad gradients under a finite loss. They do harm only if an update takes them: the script may skip it.
        self.pending: Suspect | None = None
        self.loss_sites: set[Any] = set()
        self._overflows = Overflows()
        self.scrutiny = Scrutiny(self.session, self.tape, self.suspect)
        self._scaling: tuple[Any, Tensor] | None = None
        self._unchecked_weights: list[Tensor] = []
        self._known_bad_buffers: set[tuple[int, str]] = set()
        self._spoiled_buffers: dict[str, Facts] = {}
        self.last_inspected: int | None = None
        self.tape.on_inspection = self.loss_inspected
        self._own_gradients: OwnGradients | None = None
        self._is_reduced = False
        self._summons_awaited = 0
        # Under healing: the step in its backward pass, and the weights whose next update is to be skipped.
        self._patient: TorchPatient | None = None
        self._dropped: set[int] = set()
        self._withheld: list[tuple[Tensor, Tensor]] = []
        self._doubted_loss: tuple[Link, Tensor] | None = None
        self.tape.keeps_outputs = self.session.healer is not None

    def release(self) -> None:
        self.restart()
        self.optimizers = Optimizers()

    def _join_job(self) -> None:
        if self.session.rank is None and parallel_internals.is_in_job() and torch.distributed.get_world_size() > 1:
            peers = TorchPeers()
            self.session.join(peers, os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
            self._own_gradients = OwnGradients(peers, self._guarded)

    def suspect(self, program: Program | None, phase: str, what: str, where: Where, step: int | None = None) -> Suspect:
        self._join_job()
        session = self.session
        step = session.steps if step is None else step
        lab = TorchLab(program, self.tape.ring, self.optimizers, step, session.updates)
        update_site = self._where_updated(program.leaves).site if program else None
        return Suspect(lab, Sighting(step, session.updates, phase, what, where.site, False, update_site=update_site))

    def _where_updated(self, leaves: Sequence[Tensor]) -> Where:
        for leaf in (*leaves[-1:], *leaves[:1], *self.optimizers.weights()[:1]):
            write = self.tape.ring.last_write(leaf)
            where = self.optimizers.where_updated(leaf) or (write and write.where)
            if where:
                return where
        return Where()

    def report(self, suspect: Suspect, **changes: Any) -> None:
        self.pending = None
        self.session.diagnose(
            suspect.lab, replace(suspect.sighting, **changes), finding.traced_to(self._spoiled_buffers)
        )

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
        if not roots or not all(isinstance(root, Tensor) and measure.floats_of(root) is not None for root in roots):
            return None
        differentiated = roots[0]
        if scaling is not None and scaling[1].numel() == 1 and internals.node_of(scaling[1]) is not None:
            roots, seeds = [scaling[1]], [None]
        self._join_job()
        step = Step(self.tape, self.optimizers, roots, seeds)
        self._is_reduced = self._own_gradients is not None and self._own_gradients.expect(step, differentiated)
        if self.session.healer is not None:
            if self._doubted_loss is not None and self._doubted_loss[0].call in step.calls:
                self._doubted_loss = None
            self.report_doubted_loss()
            self._patient = TorchPatient(step, self._dropped)
            self._patient.warn_other_ranks(differentiated)
            self._dropped.difference_update(map(id, step.leaves))
        return step, scaling and scaling[0]

    def backward_raised(self, step: Step, error: BaseException) -> None:
        if "nan values" in str(error):  # anomaly detection
            self.pending = self.suspect(step.program(self.tape), "backward", "a gradient was not finite", step.where)

    def after_backward(self, step: Step, scaler: Any, returned: Sequence[Any] | None, keeps_graph: bool) -> None:
        session, number = self.session, self.session.steps
        if step.is_sharded:
            step.find_shards()
        own = self._own_gradients.take() if self._own_gradients else None
        gradients = [g for g in returned or [leaf.grad for leaf in step.leaves] if g is not None]
        buffers = float_buffers(step.calls, self._known_bad_buffers)
        scale = None if scaler is None else internals.scale_of(scaler)
        scalars = step.losses if scale is None else [*step.losses, scale]
        values, norms = measure.read(scalars, [*gradients, *(buffer.now for buffer in buffers), *(own or ())])
        loss_scale = 1.0 if scale is None else values.pop() or 1.0
        loss = sum(values) if values else None
        gradient_norm = measure.total(norms[: len(gradients)]) / loss_scale
        own_norm = None if self._is_reduced else gradient_norm * loss_scale
        if own is not None:
            own_norm = measure.total(norms[len(gradients) + len(buffers) :])
            # The squares of a huge, finite gradient overflow. Only a replay can tell that from an infinite one.
            own_norm = None if own_norm == math.inf and not step.is_sharded else own_norm
        if not math.isfinite((loss or 0) + gradient_norm) and scale is None:
            self.optimizers.measure_all()  # L-BFGS moves the weights between the calls of its closure
        weight_norm, spoiled_weights = self._weigh(step)
        if number < STEPS_MARKED:
            self._describe_run(step)
        session.add_step(Reading(number, loss, gradient_norm, weight_norm, self.optimizers.learning_rate()), own_norm)

        if spoiled_weights:
            self._weights_spoiled_by_hand(spoiled_weights[0], step.where, number - 1)
        patient, self._patient = self._patient, None
        if patient is not None and not returned and not step.is_sharded and (patient.is_ddp or not self._is_reduced):
            patient.loss_scale, session.patient = None if scale is None else loss_scale, patient
        if loss is not None and not math.isfinite(loss):
            suspect = self.suspect(step.program(self.tape), "forward", f"the loss was {loss}", step.where, number)
            self.report(suspect, loss=loss, can_recover=math.isfinite(gradient_norm))
        elif not math.isfinite(gradient_norm) or (step.is_sharded and math.isnan(own_norm or 0)):
            self._bad_gradients(step, number, loss, scale is not None and loss_scale)
        else:
            self._gradients_sound()
            self.loss_sites.update(step.loss_sites())
            if session.finding is None and session.experiments_allowed:
                self.scrutiny.after_sound_step(step, number, loss, gradient_norm, self._is_reduced)
        for buffer, norm in zip(buffers, norms[len(gradients) :]):
            if not math.isfinite(norm) and not session.has_healed(number):
                self._bad_buffer(buffer, number)
        session.patient = None
        if not keeps_graph and (self.pending is None or self.pending.sighting.step != number):
            step.forget()
        self.tape.end_step()
        session.end_step()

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

    def _weigh(self, step: Step) -> tuple[float, list[Tensor]]:
        """Optimizers' weights are checked as they are updated. Others are checked a step late, or on saving."""
        optimizers = self.optimizers
        if optimizers:
            optimizers.meet_new()
            self._unchecked_weights = []
            return optimizers.weight_norm(), []
        norm, bad = optimizers.check(step.leaves)
        seen_before = set(map(id, self._unchecked_weights))
        optimizers.bad_from_start.update(id(weight) for weight in bad if id(weight) not in seen_before)
        self._unchecked_weights = step.leaves
        return norm, [weight for weight in bad if id(weight) in seen_before]

    def check_weights_updated_by_hand(self) -> None:
        _, bad = self.optimizers.check(self._unchecked_weights)
        if bad:
            where = internals.LOCATOR.here()
            self._weights_spoiled_by_hand(bad[0], where, self.session.steps - 1)

    def _weights_spoiled_by_hand(self, weight: Tensor, where: Where, step: int) -> None:
        if self.session.finding is not None:
            return
        program = update.of_last_write(self.tape, weight)
        where = program.calls[0].where if program else where
        suspect = self.suspect(program, "update", "an update left a weight that is not finite", where, step)
        self.report(suspect, weights_hit=True, approximate=True)

    def _bad_gradients(self, step: Step, number: int, loss: float | None, loss_scale: float) -> None:
        suspect = self.suspect(step.program(self.tape), "backward", "a gradient was not finite", step.where, number)
        suspect.sighting = replace(suspect.sighting, loss=loss, is_reduced=self._is_reduced)
        # Healing cannot wait for the update: a gradient clip before it must see the corrected gradients.
        if not loss_scale and (not self.optimizers or self.session.patient is not None):
            self.report(suspect)
            return
        due = self._overflows.is_worth_testing(number, under_scaler=bool(loss_scale))
        # No replay on one rank shows a bad link, or a sharded model. A scale that has sunk below 1 does.
        is_hopeless = due and self._is_reduced and 0 < loss_scale < 1
        fails = due and self.session.experiments_allowed and suspect.lab.fails_at_any_loss_scale()
        if fails or is_hopeless or self._is_summoned(wait=not loss_scale and self.pending is None):
            self.report(suspect if loss_scale else self.pending or suspect)
        elif loss_scale:
            self.session.skipped_steps += 1
        elif self.pending is None:
            self.pending = suspect

    def _is_summoned(self, wait: bool) -> bool:
        """Going on could leave this rank stuck in a collective, such as that of a gradient clip."""
        council = self.session.council
        if council is None or self.session.finding is not None:
            return False
        if self.session.patient is not None:
            return council.is_summoned(_SUMMONS_SECONDS)
        self._summons_awaited += wait
        return council.is_summoned(_SUMMONS_SECONDS * (wait and self._summons_awaited <= _MOST_SUMMONS_AWAITED))

    def _gradients_sound(self) -> None:
        self._overflows.end_streak()
        if self.pending is not None:
            self.session.note_discarded(self.pending.sighting.step)
            self.pending = None

    def _bad_buffer(self, buffer: Buffer, number: int) -> None:
        self._known_bad_buffers.add(buffer.key)
        is_news = buffer.just_got_nan and len(self._spoiled_buffers) < _MOST_BUFFERS_EXAMINED
        if self.session.finding is not None or not (buffer.is_running_statistic or is_news):
            return
        what = f"the buffer {buffer.name} was not finite"
        suspect = self.suspect(buffer.program(self.tape), "forward", what, buffer.call.where, number)
        if buffer.is_running_statistic:
            self.report(suspect)
            return
        name = suspect.lab.name_of(buffer.module, buffer.name)
        bench = self.session.examine(suspect.lab, suspect.sighting)
        plan.try_fixes(bench)
        self._spoiled_buffers[name] = bench.facts
        self.session.note(name, f"The buffer {name} got a NaN at step {number}.")
        self.tape.on_inference = self._inference_with_spoiled_buffers

    def _inference_with_spoiled_buffers(self, call: Call, result: Any) -> None:
        if self.session.finding is not None or call.modules is None:
            return
        spoiled = {module for module, _ in self._known_bad_buffers}
        slot = next((slot for slot, tensor in enumerate(tensors_in(result)) if measure.has_nan(tensor)), None)
        if slot is not None and any(id(module) in spoiled for module in call.modules.modules()):
            program = Program(with_ancestors([call]), goal=Link(call, slot))
            self.report(self.suspect(program, "forward", "the model's output held NaN", call.where))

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
        suspect = self.suspect(program_for(self.tape, link), "forward", f"the loss was {number}", link.call.where)
        self.report(suspect, loss=number)

    def before_update(self, optimizer: Optimizer) -> None:
        for weight in weights_of(optimizer) if self._dropped else ():
            if id(weight) in self._dropped and weight.grad is not None:  # an optimizer leaves such a weight alone
                self._dropped.remove(id(weight))
                self._withheld.append((weight, weight.grad))
                weight.grad = None
        # A fused optimizer is told of overflows by the scaler, and skips them itself.
        if self.pending is None or hasattr(optimizer, "found_inf"):
            return
        gradients = [weight.grad for weight in weights_of(optimizer) if weight.grad is not None]
        # What is bad in a sharded gradient may all have landed on other ranks.
        if not all(map(measure.is_finite, gradients)) or self._is_summoned(wait=self.pending.sighting.is_reduced):
            self.report(self.pending)
        elif any(leaf.grad is not None and not measure.is_finite(leaf.grad) for leaf in self.optimizers.weights()):
            return  # they are another optimizer's
        else:
            self._gradients_sound()

    def begin_update(self, optimizer: Optimizer, has_closure: bool) -> tuple[bool, bool]:
        """Whether the optimizer has state from before, and whether that is bad: a checkpoint may have brought it."""
        if not has_closure:
            self.before_update(optimizer)
        if not self.optimizers.is_first_step(optimizer):
            return True, False
        slots = [slot for state in optimizer.state.values() for slot in tensors_in(state)]
        return bool(slots), not all(map(math.isfinite, measure.read([], slots)[1]))

    def after_update(self, optimizer: Optimizer, had_state: bool, state_was_bad: bool) -> None:
        session = self.session
        if self._withheld:
            while self._withheld:
                skipped, zeros = self._withheld.pop()
                skipped.grad = zeros
            return
        before = self.optimizers.weight_norm()
        bad = self.optimizers.measure(optimizer)
        if not bad and session.finding is None and session.experiments_allowed and session.steps:
            self.scrutiny.after_sound_update(optimizer, before, self.optimizers.weight_norm(), had_state)
        if bad and session.finding is None and session.steps:
            weight, where = bad[0], internals.LOCATOR.here()
            if weight.grad is None or measure.is_finite(weight.grad):
                program = None
                if weight.grad is not None:
                    program = update.of_optimizer(self.tape, optimizer, weight, where, had_state, state_was_bad)
                rate = self.optimizers.learning_rate() or 0.0
                what = (
                    "the update left a weight that is not finite"
                    if math.isfinite(rate)
                    else f"the learning rate was {rate}"
                )
            else:
                program = update.of_last_write(self.tape, weight.grad)
                what = "a gradient was not finite when the update took it"
            suspect = self.suspect(program, "update", what, where, session.steps - 1)
            gradient = weight.grad
            is_reduced = gradient is not None and self.tape.was_received(gradient) and not measure.is_finite(gradient)
            self.report(suspect, weights_hit=True, approximate=had_state, is_reduced=is_reduced)
        session.updates += 1
