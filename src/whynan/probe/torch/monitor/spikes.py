"""Hand the core's scrutiny the steps and updates that spike."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

from torch.optim import Optimizer

from ...core import spot_checks
from ...core.base.locations import Where
from ...core.heal.policy import HealedStep
from ...core.session import Session
from ..base import measure
from ..record import update_program
from ..record.optimizers import weights_of
from ..record.partial_updates import follows_gradients
from ..record.step import Step
from ..record.tape import Tape
from .bad_steps import TorchBadStep


class SpotChecks:
    def __init__(self, session: Session, tape: Tape, bad_step: Callable[..., TorchBadStep]) -> None:
        self._session, self._tape, self._bad_step = session, tape, bad_step
        self._core = spot_checks.SpotChecks(session)

    def after_sound_step(
        self, step: Step, number: int, loss: float | None, gradient_norm: float, is_reduced: bool
    ) -> None:
        if self._core.spikes.gradient_spikes(number, gradient_norm, loss):
            channel = self._session.channel
            source = channel.who_spiked(number, gradient_norm) if channel and is_reduced else "me"
            if source != "another":
                self._examine_gradient_spike(step, number, loss, gradient_norm, in_reduction=source == "nobody")
        self._core.examine_rise(
            lambda what: self._bad_step(step.program(self._tape), "update", what, step.where, number)
        )
        is_comparable = step.gradients_were_fresh and not is_reduced and not self._session.has_healed(number)
        if self._core.recheck_is_due(number) and is_comparable and self._session.finding is None:
            bad_step = self._bad_step(step.program(self._tape), "backward", "", step.where, number)
            self._core.recheck(bad_step, HealedStep(loss, gradient_norm), bad_step.recorded.numbers)
        if self._core.audit_is_due:
            bad_step = self._bad_step(step.program(self._tape), "forward", spot_checks.DISAGREEMENT, step.where, number)
            self._core.audit(bad_step.recorded, bad_step.symptom)

    def _examine_gradient_spike(
        self, step: Step, number: int, loss: float | None, gradient_norm: float, in_reduction: bool
    ) -> None:
        program = step.program(self._tape)
        if program is None:
            return
        program.gradient_ceiling = gradient_norm / spot_checks.REPEATED_WITHIN
        what = f"the gradient norm jumped to {gradient_norm:.3g}"
        bad_step = self._bad_step(program, "backward", what, step.where, number)
        if in_reduction:
            self._session.diagnose(bad_step.recorded, replace(bad_step.symptom, loss=loss, is_reduced=True))
        else:
            self._core.examine_gradient_spike(bad_step.recorded, replace(bad_step.symptom, loss=loss))

    def after_weights_doubled(
        self, optimizer: Optimizer, before: float, after: float, had_state: bool, where: Where
    ) -> None:
        number, weights = self._session.steps - 1, [w for w in weights_of(optimizer) if w.grad is not None]
        rate = max(
            (group["lr"] for group in optimizer.param_groups if isinstance(group.get("lr"), float)), default=None
        )
        size = sum(weight.numel() for weight in weights)
        # A line search, or a rule that finds its own step size, is not bound by the learning rate.
        is_bound = follows_gradients(optimizer)
        if not (is_bound and weights and self._core.spikes.weights_spike(number, before, after, rate, size)):
            return
        norms = measure.read([], weights)[1]
        program = update_program.of_optimizer(self._tape, optimizer, weights[norms.index(max(norms))], where, had_state)
        what = f"the weight norm jumped from {before:.3g} to {after:.3g}"
        bad_step = self._bad_step(program, "update", what, where, number)
        self._core.examine_weight_spike(bad_step.recorded, bad_step.symptom)
