"""Check the weights after each update, and keep bad gradients from reaching one."""

from __future__ import annotations

import math

from torch import Tensor
from torch.optim import Optimizer

from ..core.healing import SkippedUpdates
from ..core.sites import Where
from . import internals, measure, update
from .arguments import tensors_in
from .optimizers import Record, weights_of
from .scrutiny import Scrutiny
from .step import Step
from .suspects import Suspects

# What `begin_update` says of every update but an optimizer's first, and the first after it has loaded a checkpoint.
SOUND_STATE = True, False


class UpdateWatch:
    def __init__(self, suspects: Suspects, scrutiny: Scrutiny) -> None:
        self.suspects, self.scrutiny = suspects, scrutiny
        self.session, self.tape, self.optimizers = suspects.session, suspects.tape, suspects.optimizers
        self.skipped = SkippedUpdates()
        self._unchecked_weights: list[Tensor] = []

    def weigh(self, step: Step) -> tuple[float, list[Tensor]]:
        """Optimizers' weights are checked as they are updated. Others are checked a step late, or on saving."""
        optimizers = self.optimizers
        if optimizers:
            optimizers.meet_new(self.tape.ring)
            self._unchecked_weights = []
            return optimizers.weight_norm, []
        norm, bad = optimizers.check(step.leaves)
        seen_before = set(map(id, self._unchecked_weights))
        optimizers.bad_from_start.update(id(weight) for weight in bad if id(weight) not in seen_before)
        self._unchecked_weights = step.leaves
        return norm, [weight for weight in bad if id(weight) in seen_before]

    def check_weights_updated_by_hand(self) -> None:
        _, bad = self.optimizers.check(self._unchecked_weights or self.optimizers.partly_read())
        if bad:
            where = internals.LOCATOR.here()
            self.weights_spoiled_by_hand(bad[0], where, self.session.steps - 1)

    def weights_spoiled_by_hand(self, weight: Tensor, where: Where, step: int) -> None:
        if self.session.finding is not None:
            return
        program = update.of_last_write(self.tape, weight)
        where = program.calls[0].where if program else where
        suspect = self.suspects.make(program, "update", "an update left a weight that is not finite", where, step)
        self.suspects.report(suspect, weights_hit=True, approximate=True)

    def gradients_checked(self, step: Step, norm: float) -> None:
        if self.tape.thread.open_call is None and self.session.healer is None:
            self.tape.custody.take(step.leaves, norm)
        else:
            self.tape.custody.give_up()

    def _weigh_leeway(self, optimizer: Optimizer) -> None:
        record = self.optimizers.record_of(optimizer)
        leeway = None if record is None else record.leeway
        if not self.tape.recorded_until_this_pause:
            self.tape.custody.give_up()
        if leeway is not None:
            leeway.before_update(optimizer, self.tape.custody)
        if leeway is None or not leeway.covers_update:  # it may change the gradients, and hand them to another
            self.tape.custody.give_up()

    def before_update(self, optimizer: Optimizer) -> None:
        if self.optimizers.any_may_earn_leeway:
            self._weigh_leeway(optimizer)
        if self.skipped:
            self.skipped.withhold(weights_of(optimizer))
        # A fused optimizer is told of overflows by the scaler, and skips them itself.
        if self.suspects.pending is None or hasattr(optimizer, "found_inf"):
            return
        gradients = [weight.grad for weight in weights_of(optimizer) if weight.grad is not None]
        # What is bad in a sharded gradient may all have landed on other ranks.
        if not all(map(measure.is_finite, gradients)) or self.suspects.is_summoned(
            wait=self.suspects.pending.sighting.is_reduced
        ):
            self.suspects.report(self.suspects.pending)
        elif any(leaf.grad is not None and not measure.is_finite(leaf.grad) for leaf in self.optimizers.weights()):
            return  # they are another optimizer's
        else:
            self.suspects.gradients_sound()

    @property
    def is_idle(self) -> bool:
        """Then `before_update` has nothing to do."""
        return self.suspects.pending is None and self.session.healer is None and not self.optimizers.any_may_earn_leeway

    def begin_update(self, optimizer: Optimizer, record: Record, has_closure: bool) -> tuple[bool, bool]:
        """Whether the optimizer has state from before, and whether that is bad: a checkpoint may have brought it."""
        if not has_closure:
            self.before_update(optimizer)
        if not record.has_unread_state:
            return SOUND_STATE
        record.stepped_at, record.has_unread_state = internals.LOCATOR.here(), False
        slots = [slot for state in optimizer.state.values() for slot in tensors_in(state)]
        is_finite = all(map(math.isfinite, measure.read([], slots)[1]))
        return bool(slots), not is_finite or update.has_negative_squares(optimizer)

    def after_update(self, optimizer: Optimizer, had_state: bool, state_was_bad: bool) -> None:
        session, optimizers = self.session, self.optimizers
        if session.healer is not None and self.skipped.give_back():
            return
        before = optimizers.weight_norm
        bad = optimizers.measure(optimizer, after_update=True)
        if (bad or optimizers.weight_norm >= 2 * before) and session.finding is None:
            # With no step seen, the gradient may be from `torch.func`, or zeros that only set up the optimizer's state.
            if bad and (session.steps or (bad[0].grad is not None and not measure.is_finite(bad[0].grad))):
                self._blame_update(optimizer, bad[0], had_state, state_was_bad)
            elif session.steps and session.experiments_allowed:
                self.scrutiny.after_weights_doubled(optimizer, before, optimizers.weight_norm, had_state)
        session.updates += 1

    def _blame_update(self, optimizer: Optimizer, weight: Tensor, had_state: bool, state_was_bad: bool) -> None:
        where, gradient, program = internals.LOCATOR.here(), weight.grad, None
        if gradient is None or measure.is_finite(gradient):
            if gradient is not None:
                was_zero = id(weight) in self.optimizers.all_zeros
                program = update.of_optimizer(self.tape, optimizer, weight, where, had_state, state_was_bad, was_zero)
            rate, is_reduced = self.optimizers.learning_rate() or 0.0, False
            what = (
                "the update left a weight that is not finite"
                if math.isfinite(rate)
                else f"the learning rate was {rate}"
            )
        else:
            program, is_reduced = update.of_last_write(self.tape, gradient), self.tape.was_received(gradient)
            what = "a gradient was not finite when the update took it"
        step = self.session.steps - 1 if self.session.steps else self.session.updates
        suspect = self.suspects.make(program, "update", what, where, step)
        self.suspects.report(suspect, weights_hit=True, approximate=had_state, is_reduced=is_reduced)
