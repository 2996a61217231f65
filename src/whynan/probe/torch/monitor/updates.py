"""Check the weights after each update, and keep bad gradients from reaching one."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...core.base.locations import Where
from ...core.heal.policy import SkippedUpdates
from ...core.session import Session
from ..base import internals, measure
from ..base.arguments import tensors_in
from ..detect.bad_gradients import has_bad_gradient
from ..record import update_program
from ..record.calls import size_in_bytes
from ..record.optimizers import Record, weights_of
from ..record.partial_updates import follows_gradients
from ..record.step import Step
from ..stop.training_state import State
from .bad_steps import BadSteps
from .spikes import SpotChecks

# What `begin_update` says of every update but an optimizer's first, and the first after it has loaded a checkpoint.
SOUND_STATE = True, False
# An update this long can pass the largest float16.
_RISKY_MOVE = 1e4


class UpdateWatch:
    def __init__(self, bad_steps: BadSteps, spot_checks: SpotChecks) -> None:
        self.bad_steps, self.spot_checks, self._triage = bad_steps, spot_checks, bad_steps.triage
        self.session, self.tape, self.optimizers = bad_steps.session, bad_steps.tape, bad_steps.optimizers
        self.skipped = SkippedUpdates()
        self._unchecked_weights: list[Tensor] = []
        self._updates_at_last_step = -1
        self._is_next_ordinary = False
        # Names the weights that the script updates by hand, for the stop policy.
        self._by_hand = object()
        self._stopping = self.session.stopping
        self._stopping.keep_now = partial(self._keep, is_last_chance=True)

    @property
    def updated_by_hand(self) -> list[Tensor]:
        return self._unchecked_weights

    def _read_state(self, with_copies: bool = False) -> State:
        return self.bad_steps.models.read(self._unchecked_weights, with_copies)

    def _keep(self, is_last_chance: bool = False) -> None:
        if self._stopping.weights_finite:
            updates = self.session.updates if self.optimizers else max(self.session.steps - 1, 0)
            self._stopping.rescue.keep(self._read_state, updates, is_last_chance)

    def keep_state(self, step: Step, gradient_norm: float, is_bad: bool) -> None:
        """After a backward pass, while the weights are as the last update left them."""
        session = self.session
        updates = session.updates if self.optimizers else session.steps - 1
        # Amid an accumulation, no rerun could begin here.
        is_due = session.rewind.snapshots.is_due(updates) and (
            self._updates_at_last_step != updates or not self.optimizers
        )
        self._updates_at_last_step = updates
        is_risky = not is_bad and not abs(self.optimizers.learning_rate() or 0) * gradient_norm < _RISKY_MOVE
        self._is_next_ordinary = not (is_bad or is_risky)
        if not (is_bad or is_risky or is_due) or not self._stopping.weights_finite:
            return
        self.bad_steps.models.note(step.calls, is_bad)
        if is_risky or (is_bad and not self.optimizers):
            self._keep()
        if is_due and not is_bad:
            session.rewind.snapshot(partial(self._read_state, with_copies=True), session.steps - 1, updates)

    def optimizer_made(self) -> None:
        """A sweep's next trial may be starting."""
        if self.session.updates:
            self.bad_steps.models.forget()
            self._stopping.rescue.forget()

    def rolled_back(self) -> None:
        """The gradients that earlier passes have added up are those of the weights that were taken back."""
        weights = [
            weight for each in self.optimizers.in_use() for weight in weights_of(each) if weight.grad is not None
        ]
        for weight in weights:
            weight.grad.detach().zero_()  # type: ignore[union-attr]
        self.skipped.skip(weights)
        self.bad_steps.log.clear()
        self.bad_steps.settle_gradients()
        self.optimizers.measure_all()

    def measure_again(self) -> None:
        """The script may have put good weights back."""
        for optimizer, record in self.optimizers.corrupted():
            record.is_corrupted = bool(self.optimizers.measure(optimizer))
            self._stopping.measured(record.key, not record.is_corrupted)

    def weigh(self, step: Step) -> tuple[float, list[Tensor]]:
        """Optimizers' weights are checked as they are updated. Others are checked a step late, or on saving."""
        optimizers = self.optimizers
        if optimizers:
            optimizers.meet_new(self.tape.recent_calls)
            self._unchecked_weights = []
            return optimizers.weight_norm, []
        norm, bad = optimizers.check(step.leaves)
        seen_before = set(map(id, self._unchecked_weights))
        optimizers.bad_from_start.update(id(weight) for weight in bad if id(weight) not in seen_before)
        self._unchecked_weights, corrupted = step.leaves, [weight for weight in bad if id(weight) in seen_before]
        if seen_before.isdisjoint(map(id, step.leaves)):
            self._by_hand = object()
        else:
            self._triage.update_made(self._by_hand, not corrupted)
        return norm, corrupted

    def check_weights_updated_by_hand(self) -> None:
        _, bad = self.optimizers.check(self._unchecked_weights or self.optimizers.partly_read())
        if self._unchecked_weights and (bad or not self._stopping.weights_finite):
            self._stopping.measured(self._by_hand, not bad)
        if bad:
            where = internals.LOCATOR.here()
            self.weights_corrupted_by_hand(bad[0], where, self.session.steps - 1)

    def weights_corrupted_by_hand(self, weight: Tensor, where: Where, step: int) -> None:
        if self.session.finding is not None:
            return
        if self.optimizers:
            self._stopping.measured(self.optimizers.key_of(weight), False)
        program = update_program.of_last_write(self.tape, weight)
        where = program.calls[0].where if program else where
        bad_step = self.bad_steps.make(program, "update", "an update left a weight that is not finite", where, step)
        self.bad_steps.triage.report(bad_step, weights_hit=True, approximate=True)

    def before_update(self, optimizer: Optimizer) -> None:
        if self.bad_steps.late.has_backward_pass:
            self.bad_steps.late.settle()
        if self.skipped:
            self.skipped.withhold(weights_of(optimizer))
        # A fused optimizer is told of overflows by the scaler, and skips them itself.
        if self.bad_steps.bad_gradients is None or hasattr(optimizer, "found_inf"):
            return
        own, pending = weights_of(optimizer), self._triage.pending
        if any(map(has_bad_gradient, own)):
            self._keep(is_last_chance=True)
            self._triage.update_takes_bad_gradients()
        # What is bad in a sharded gradient may all have landed on other ranks.
        elif pending is not None and self._triage.is_asked_to_join(wait=pending.symptom.is_reduced):
            self._keep(is_last_chance=True)
            self._triage.report(pending)
        own_ids = set(map(id, own))
        if not any(has_bad_gradient(weight) for weight in self.optimizers.weights() if id(weight) not in own_ids):
            self.bad_steps.settle_gradients()

    @property
    def is_idle(self) -> bool:
        """Then `before_update` has nothing to do."""
        return not (self.bad_steps.bad_gradients or self.session.healer or self.bad_steps.late.has_backward_pass)

    def begin_update(self, optimizer: Optimizer, record: Record, has_closure: bool) -> tuple[bool, bool]:
        """Whether the optimizer has state from before, and whether that is bad: a checkpoint may have brought it."""
        if not has_closure:
            self.before_update(optimizer)
        if not record.has_unread_state:
            return SOUND_STATE
        record.stepped_at, record.has_unread_state = internals.LOCATOR.here(), False
        slots = [slot for state in optimizer.state.values() for slot in tensors_in(state)]
        is_finite = all(map(math.isfinite, measure.read([], slots)[1]))
        return bool(slots), not is_finite or update_program.has_negative_squares(optimizer)

    def after_update(self, optimizer: Optimizer, had_state: bool, state_was_bad: bool) -> None:
        session, optimizers = self.session, self.optimizers
        if session.healer is not None and self.skipped.give_back():
            return
        record = optimizers.record_of(optimizer)
        assert record is not None
        self.bad_steps.late.count_update()
        if had_state and not state_was_bad and self._checks_late(optimizer, record):
            return
        if self.bad_steps.late:
            self.bad_steps.late.settle()
        before = optimizers.weight_norm
        bad = optimizers.measure(optimizer, after_update=True)
        record.is_corrupted = bool(bad and session.steps)
        if bad or not (self.bad_steps.bad_gradients and hasattr(optimizer, "found_inf")):
            optimizers.note_update(record)
            self.bad_steps.log.updated(optimizer)
            self._triage.update_made(record.key, not record.is_corrupted)
        self._judge(optimizer, record, bad, before, (had_state, state_was_bad), None)
        session.updates += 1

    def _checks_late(self, optimizer: Optimizer, record: Record) -> bool:
        """One of PyTorch's own rules, on gradients that were found sound, spoils a weight only by a rare fault."""
        weights, session = optimizer.param_groups[0]["params"], self.session
        if not weights or weights[0].is_cpu or not (self._is_next_ordinary and self.bad_steps.may_check_late):
            return False
        weights = [weight for weight in weights_of(optimizer) if weight.requires_grad]
        gradients = [each for weight in weights if (each := weight.grad) is not None and not each.is_sparse]
        is_own_work = self.tape.recent_calls.gradient_reads or not follows_gradients(optimizer)
        if is_own_work or len(gradients) < len(weights) or any(each.dtype is torch.float16 for each in weights):
            return False
        size = sum(map(size_in_bytes, gradients))
        # They explain a fault, and a large model has no room for them.
        kept = [(each, internals.version_of(each)) for each in gradients] if self.bad_steps.late.has_room(size) else []
        measurement, finish = self.optimizers.begin_measuring(optimizer)

        def conclude() -> None:
            before, bad = self.optimizers.weight_norm, finish()
            if bad or self.optimizers.weight_norm >= 2 * before:
                with _as_after_update(session, weights, kept):
                    self._judge(optimizer, record, bad, before, SOUND_STATE, record.stepped_at)

        self.bad_steps.late.add(measurement, conclude, size * bool(kept), is_pass=False)
        self.optimizers.note_update(record)
        self.bad_steps.log.updated(optimizer)
        self._triage.update_made(record.key, True)
        session.updates += 1
        return True

    def _judge(
        self,
        optimizer: Optimizer,
        record: Record,
        bad: list[Tensor],
        before: float,
        state: tuple[bool, bool],
        where: Where | None,
    ) -> None:
        session, optimizers = self.session, self.optimizers
        if (bad or optimizers.weight_norm >= 2 * before) and session.finding is None:
            where = where or internals.LOCATOR.here()
            # With no step seen, the gradient may be from `torch.func`, or zeros that only set up the optimizer's state.
            if bad and (session.steps or (bad[0].grad is not None and not measure.is_finite(bad[0].grad))):
                record.is_corrupted = True
                self._stopping.measured(record.key, False)
                self._blame_update(optimizer, bad[0], where, *state)
            elif session.steps and session.experiments_allowed:
                self.spot_checks.after_weights_doubled(optimizer, before, optimizers.weight_norm, state[0], where)

    def _blame_update(
        self, optimizer: Optimizer, weight: Tensor, where: Where, had_state: bool, state_was_bad: bool
    ) -> None:
        gradient, program = weight.grad, None
        if gradient is None or measure.is_finite(gradient):
            if gradient is not None:
                was_zero = id(weight) in self.optimizers.all_zeros
                program = update_program.of_optimizer(
                    self.tape, optimizer, weight, where, had_state, state_was_bad, was_zero
                )
            rate, is_reduced = self.optimizers.learning_rate() or 0.0, False
            what = (
                "the update left a weight that is not finite"
                if math.isfinite(rate)
                else f"the learning rate was {rate}"
            )
        else:
            program, is_reduced = update_program.of_last_write(self.tape, gradient), self.tape.was_received(gradient)
            what = "a gradient was not finite when the update used it"
        step = self.session.steps - 1 if self.session.steps else self.session.updates
        bad_step = self.bad_steps.make(program, "update", what, where, step)
        self.bad_steps.triage.report(bad_step, weights_hit=True, approximate=had_state, is_reduced=is_reduced)


@contextlib.contextmanager
def _as_after_update(session: Session, weights: list[Tensor], kept: list[tuple[Tensor, int]]) -> Iterator[None]:
    """The weights have the gradients of that update again, where those were kept and not overwritten."""
    now = [weight.grad for weight in weights]
    then = [each if internals.version_of(each) == version else None for each, version in kept] or [None] * len(now)
    session.updates -= 1
    try:
        for weight, gradient in zip(weights, then):
            weight.grad = gradient
        yield
    finally:
        session.updates += 1
        for weight, gradient in zip(weights, now):
            weight.grad = gradient
