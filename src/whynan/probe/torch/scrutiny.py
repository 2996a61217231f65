"""Quiet replays of steps that are finite but suspicious, and the audit that the user asked for."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

from torch.optim import Optimizer

from ..core import plan
from ..core.bench import Bench
from ..core.facts import AUDIT, FINITE, MACHINE_CAUSES, REPLAY
from ..core.lab import NotRun
from ..core.leaps import Leaps
from ..core.session import Session
from ..core.verdict import decide
from . import internals, measure, update
from .lab import Suspect
from .optimizers import weights_of
from .step import Step
from .tape import Tape

# A replay has repeated a leap if its gradient comes within this factor.
_REPEATED_WITHIN = 100


class Scrutiny:
    def __init__(self, session: Session, tape: Tape, suspect: Callable[..., Suspect]) -> None:
        self._session, self._tape, self._suspect = session, tape, suspect
        self._leaps = Leaps()
        self._audited = False

    def after_sound_step(
        self, step: Step, number: int, loss: float | None, gradient_norm: float, is_reduced: bool
    ) -> None:
        if self._leaps.gradient_leaps(number, gradient_norm, loss):
            council = self._session.council
            source = council.who_leapt(number, gradient_norm) if council and is_reduced else "me"
            if source != "another":
                self._examine_gradient_leap(step, number, loss, gradient_norm, in_reduction=source == "nobody")
        if self._session.settings.audit and not self._audited and self._session.finding is None:
            self._audit(step, number)

    def _examine_gradient_leap(
        self, step: Step, number: int, loss: float | None, gradient_norm: float, in_reduction: bool
    ) -> None:
        program = step.program(self._tape)
        if program is None:
            return
        program.gradient_ceiling = gradient_norm / _REPEATED_WITHIN
        what = f"the gradient norm leapt to {gradient_norm:.3g}"
        suspect = self._suspect(program, "backward", what, step.where, number)
        if in_reduction:
            self._session.diagnose(suspect.lab, replace(suspect.sighting, loss=loss, is_reduced=True))
            return
        bench = self._session.examine(suspect.lab, replace(suspect.sighting, loss=loss), plan.examine_device)
        if not self._blames_device(bench) and bench.facts.outcome(REPLAY) == FINITE:
            self._remember(f"at step {number} {what}, which no replay repeated")

    def _audit(self, step: Step, number: int) -> None:
        self._audited = True
        suspect = self._suspect(step.program(self._tape), "forward", "an op disagreed with the CPU", step.where, number)
        try:
            bench = self._session.examine(suspect.lab, suspect.sighting, plan.audit)
        except NotRun as reason:
            self._session.note(AUDIT, f"The audit was not run: {reason}.")
            return
        if not self._blames_device(bench):
            details = [done.detail for done in bench.facts.experiments if done.name == AUDIT]
            self._session.note(AUDIT, f"Audit: {next(iter(details), 'none, as the step ran on the CPU')}.")

    def after_sound_update(self, optimizer: Optimizer, before: float, after: float, had_state: bool) -> None:
        if after < 2 * before:  # spares the usual step all of the below
            return
        number, weights = self._session.steps - 1, [w for w in weights_of(optimizer) if w.grad is not None]
        rate = max(
            (group["lr"] for group in optimizer.param_groups if isinstance(group.get("lr"), float)), default=None
        )
        size = sum(weight.numel() for weight in weights)
        # A line search, or a rule that finds its own step size, is not bound by the learning rate.
        is_bound = type(optimizer).__module__.startswith("torch.optim") and type(optimizer).__name__ != "LBFGS"
        if not (is_bound and weights and self._leaps.weights_leap(number, before, after, rate, size)):
            return
        norms = measure.read([], weights)[1]
        where = internals.LOCATOR.locate(internals.frame_of_caller())
        program = update.of_optimizer(self._tape, optimizer, weights[norms.index(max(norms))], where, had_state, False)
        what = f"the weight norm leapt from {before:.3g} to {after:.3g}"
        suspect = self._suspect(program, "update", what, where, number)
        if not self._blames_device(self._session.examine(suspect.lab, suspect.sighting, plan.audit)):
            self._remember(f"at step {number} {what}, which its gradient and learning rate do not explain")

    def _blames_device(self, bench: Bench) -> bool:
        guilty = decide(bench.facts).cause in MACHINE_CAUSES
        if guilty:
            self._session.conclude(bench)
        return guilty

    def _remember(self, leap: str) -> None:
        self._session.unexplained_leap = leap
        self._session.note("leap", f"{leap[0].upper()}{leap[1:]}.")
