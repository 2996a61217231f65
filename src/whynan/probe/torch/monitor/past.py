"""Feed the timeline and the log of steps, and notice when the script changes what it trains."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from ...core.base.locations import Where
from ...core.record.timeline import EVAL_MODE, NEW_OPTIMIZER, NEW_WEIGHTS, Event, Moment, Norms
from ..base import active_remedies, internals
from ..detect.readings import Numbers
from ..record.step import Step
from .bad_steps import BadSteps

_MOST_KEY_LISTS = 16
# Until then, the script is still meeting its models and optimizers.
_SETTLED_AFTER = 4


class PastWatch:
    def __init__(self, bad_steps: BadSteps) -> None:
        self._session, self._rewind, self._log = bad_steps.session, bad_steps.session.rewind, bad_steps.log
        self._tape, self._optimizers = bad_steps.tape, bad_steps.optimizers
        self._key_lists: dict[Sequence[Hashable], Sequence[Hashable]] = {}
        self._trained: set[int] = set()
        self._has_new_optimizer = False
        self._was_training = True
        self.eval_called_at = Where()

    def optimizer_made(self, optimizer: Any) -> None:
        record = self._optimizers.record_of(optimizer)
        if record is None or record.made_at != Where():  # it has loaded a state
            return
        record.made_at, self._has_new_optimizer = internals.LOCATOR.here(), True
        # The log holds the weights, which must not outlive the script's use of them.
        weakref.finalize(optimizer, self._log.clear).atexit = False

    def _norms(self, keys: Sequence[Hashable], values: Sequence[float]) -> Norms:
        if len(self._key_lists) > _MOST_KEY_LISTS:
            self._key_lists.clear()
        return Norms(self._key_lists.setdefault(keys, keys), values)

    def add(self, step: Step, read: Numbers, number: int, rate: float | None, objective: Hashable) -> None:
        is_new, gradients = read.gradients.keys not in self._key_lists, self._norms(*read.gradients)
        if self._has_new_optimizer or is_new:
            self._note_change(step, number)
        is_training = step.is_in_train_mode
        if self._was_training and not is_training and self._session.updates > _SETTLED_AFTER:
            self._rewind.timeline.events.append(Event(number, EVAL_MODE, self.eval_called_at.site))
        self._was_training = is_training
        weights, buffers = self._norms(*self._optimizers.latest_norms), self._norms(*read.buffers)
        updates = self._session.updates
        self._rewind.add(
            Moment(number, updates, read.loss, read.gradient_norm, rate, objective, gradients, weights, buffers)
        )

    def _note_change(self, step: Step, number: int) -> None:
        is_settled, has_new_optimizer = self._session.updates > _SETTLED_AFTER, self._has_new_optimizer
        fresh = [id(leaf) for leaf in step.leaves if id(leaf) not in self._trained]
        self._has_new_optimizer = False
        if has_new_optimizer and len(fresh) == len(step.leaves):
            self._trained.clear()
            self._rewind.forget()
        elif fresh or has_new_optimizer:
            self._rewind.snapshots.forget()
            if is_settled:
                self._rewind.timeline.events.append(Event(number, NEW_WEIGHTS if fresh else NEW_OPTIMIZER, keys=fresh))
        if self._optimizers:
            self._trained.update(fresh)

    def keep(self, step: Step, number: int, objective: Hashable, is_sound: bool, is_split: bool) -> bool:
        """Whether the log has taken over the step's calls."""
        if not self._optimizers or not self._session.experiments_allowed:
            return False
        program = step.bare_program(self._tape) if is_sound else None
        if is_sound and (program is None or step.is_sharded or is_split or active_remedies.in_force):
            self._log.clear()
            return False
        return self._log.add(number, program, objective, step.gradients_were_fresh)
