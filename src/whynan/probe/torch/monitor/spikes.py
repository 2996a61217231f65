"""Hand the core's scrutiny the steps and updates that leap."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

from torch.optim import Optimizer

from ...core import spot_checks
from ...core.session import Session
from ..base import internals, measure
from ..record import update_program
from ..record.optimizers import weights_of
from ..record.partial_updates import follows_gradients
from ..record.step import Step
from ..record.tape import Tape
from .bad_steps import Suspect


class Scrutiny:
    def __init__(self, session: Session, tape: Tape, suspect: Callable[..., Suspect]) -> None:
        self._session, self._tape, self._suspect = session, tape, suspect
        self._core = spot_checks.Scrutiny(session)

    def after_sound_step(
        self, step: Step, number: int, loss: float | None, gradient_norm: float, is_reduced: bool
    ) -> None:
        if self._core.leaps.gradient_leaps(number, gradient_norm, loss):
            council = self._session.council
            source = council.who_leapt(number, gradient_norm) if council and is_reduced else "me"
            if source != "another":
                self._examine_gradient_leap(step, number, loss, gradient_norm, in_reduction=source == "nobody")
        if self._core.audit_is_due:
            suspect = self._suspect(step.program(self._tape), "forward", spot_checks.DISAGREEMENT, step.where, number)
            self._core.audit(suspect.lab, suspect.sighting)

    def _examine_gradient_leap(
        self, step: Step, number: int, loss: float | None, gradient_norm: float, in_reduction: bool
    ) -> None:
        program = step.program(self._tape)
        if program is None:
            return
        program.gradient_ceiling = gradient_norm / spot_checks.REPEATED_WITHIN
        what = f"the gradient norm leapt to {gradient_norm:.3g}"
        suspect = self._suspect(program, "backward", what, step.where, number)
        if in_reduction:
            self._session.diagnose(suspect.lab, replace(suspect.sighting, loss=loss, is_reduced=True))
        else:
            self._core.examine_gradient_leap(suspect.lab, replace(suspect.sighting, loss=loss))

    def after_weights_doubled(self, optimizer: Optimizer, before: float, after: float, had_state: bool) -> None:
        number, weights = self._session.steps - 1, [w for w in weights_of(optimizer) if w.grad is not None]
        rate = max(
            (group["lr"] for group in optimizer.param_groups if isinstance(group.get("lr"), float)), default=None
        )
        size = sum(weight.numel() for weight in weights)
        # A line search, or a rule that finds its own step size, is not bound by the learning rate.
        is_bound = follows_gradients(optimizer)
        if not (is_bound and weights and self._core.leaps.weights_leap(number, before, after, rate, size)):
            return
        norms = measure.read([], weights)[1]
        where = internals.LOCATOR.here()
        program = update_program.of_optimizer(self._tape, optimizer, weights[norms.index(max(norms))], where, had_state)
        what = f"the weight norm leapt from {before:.3g} to {after:.3g}"
        suspect = self._suspect(program, "update", what, where, number)
        self._core.examine_weight_leap(suspect.lab, suspect.sighting)
