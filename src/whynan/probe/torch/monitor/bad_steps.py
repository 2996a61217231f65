"""Make a step that a check found bad into one that the core can replay and diagnose."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Callable

import torch
from torch import Tensor

from ...core.base.locations import Where
from ...core.detect.symptom import Symptom
from ...core.diagnose import finding
from ...core.diagnose.facts import Facts
from ...core.diagnose.fix_trials import try_fixes
from ...core.session import STEPS_MARKED, Session
from ...core.trace.failure_kinds import Kind
from ...core.triage import BadStep, Triage
from ..base import distributed_internals
from ..detect.bad_gradients import BadGradients
from ..diagnose.recorded_step import TorchRecordedStep
from ..diagnose.reruns import PastSteps
from ..distributed.peers import OwnGradients, TorchPeers
from ..record import update_program
from ..record.optimizers import Optimizers
from ..record.program import Program
from ..record.step_log import StepLog
from ..record.tape import Tape
from ..stop.trained_models import Models
from .late_checks import LateChecks


class TorchBadStep(BadStep):
    recorded: TorchRecordedStep


class BadSteps:
    def __init__(self, session: Session, tape: Tape, optimizers: Optimizers, guarded: Callable[..., Any]) -> None:
        self.session, self.tape, self.optimizers, self._guarded = session, tape, optimizers, guarded
        self.triage, self.log = Triage(session), StepLog()
        # From a bad pass until its gradients are taken or thrown away.
        self.bad_gradients: BadGradients | None = None
        # How each came by its NaN. A later finding may go back to one.
        self.corrupted_buffers: dict[str, Facts] = {}
        self.own_gradients: OwnGradients | None = None
        self.models = Models(optimizers)
        self.late = LateChecks()

    @property
    def may_check_late(self) -> bool:
        """Only while nothing is wrong, and nothing is to be done with a step as soon as it ends."""
        session, settings = self.session, self.session.settings
        is_wanted_at_once = session.healer or settings.recheck or settings.audit or settings.steps
        is_calm = session.finding is None and self.bad_gradients is None and not session.is_device_suspect
        return is_calm and session.steps >= STEPS_MARKED and not is_wanted_at_once

    def join_job(self) -> None:
        if self.session.rank is None and distributed_internals.is_in_job() and torch.distributed.get_world_size() > 1:
            peers = TorchPeers()
            self.session.join(peers, os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
            self.own_gradients = OwnGradients(peers, self._guarded)

    def make(
        self, program: Program | None, phase: str, what: str, where: Where, step: int | None = None
    ) -> TorchBadStep:
        self.join_job()
        session = self.session
        step = session.steps if step is None else step
        recorded = TorchRecordedStep(program, self.tape.recent_calls, self.optimizers, step, session.updates)
        recorded.past = lambda: PastSteps(recorded.program, step, self.log, self.optimizers, session.rewind.snapshots)
        update_site = self._where_updated(program.leaves).site if program else None
        symptom = Symptom(step, session.updates, phase, what, where.site, False, update_site=update_site)
        return TorchBadStep(recorded, symptom, partial(self._prepare, recorded, step), recorded.fails_at_any_loss_scale)

    def settle_gradients(self) -> None:
        self.bad_gradients = None
        self.triage.gradients_discarded()

    def _where_updated(self, leaves: Sequence[Tensor]) -> Where:
        for leaf in (*leaves[-1:], *leaves[:1], *self.optimizers.weights()[:1]):
            write = self.tape.recent_calls.last_write(leaf)
            where = self.optimizers.where_updated(leaf) or (write and write.where)
            if where:
                return where
        return Where()

    def _prepare(self, recorded: TorchRecordedStep, step: int) -> finding.Amendment:
        recorded.may_fetch_again()
        return finding.traced_to(lru_cache(maxsize=None)(partial(self._corrupter_of, recorded, step)))

    def _corrupter_of(self, recorded: TorchRecordedStep, step: int, name: str) -> Facts | None:
        """The script may have written a weight since the last step, as a moving average or a renormalisation does."""
        weight = recorded.corrupted_weights.get(name)
        program = None if weight is None else update_program.of_last_write(self.tape, weight)
        if program is None or not self.tape.recent_calls.is_since_last_step(program.calls[0]):
            return self.corrupted_buffers.get(name)
        where = program.calls[0].where
        write = self.make(program, "update", "an update left a weight that is not finite", where, step - 1)
        runner = self.session.examine(write.recorded, replace(write.symptom, approximate=True))
        if runner.facts.failure is None or runner.facts.failure.kind not in (Kind.SINGULAR, Kind.OVERFLOW):
            return None
        try_fixes(runner)
        return runner.facts
