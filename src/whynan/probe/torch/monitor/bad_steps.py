"""Turn what a check has seen into a suspect, and hold it or hand it to the session."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Callable

import torch
from torch import Tensor

from ...core.base.locations import Where
from ...core.detect.symptom import Symptom
from ...core.diagnose import finding, plan
from ...core.diagnose.facts import Facts
from ...core.session import Session
from ...core.trace.failure_kinds import Kind
from ..base import distributed_internals
from ..diagnose.recorded_step import TorchRecordedStep
from ..distributed.peers import OwnGradients, TorchPeers
from ..record import update_program
from ..record.optimizers import Optimizers
from ..record.program import Program
from ..record.tape import Tape
from ..stop.training_state import Models

# How long, and how often, a rank with bad gradients waits to hear whether another has stopped over them.
_REQUEST_SECONDS, _MOST_REQUESTS_AWAITED = 1.0, 4


@dataclass
class BadStep:
    recorded: TorchRecordedStep
    symptom: Symptom


class BadSteps:
    def __init__(self, session: Session, tape: Tape, optimizers: Optimizers, guarded: Callable[..., Any]) -> None:
        self.session, self.tape, self.optimizers, self._guarded = session, tape, optimizers, guarded
        # Bad gradients under a finite loss. They do harm only if an update takes them: the script may skip it.
        self.pending: BadStep | None = None
        # How each came by its NaN. A later finding may go back to one.
        self.corrupted_buffers: dict[str, Facts] = {}
        self.own_gradients: OwnGradients | None = None
        self.models = Models(optimizers)
        self._requests_awaited = 0

    def join_job(self) -> None:
        if self.session.rank is None and distributed_internals.is_in_job() and torch.distributed.get_world_size() > 1:
            peers = TorchPeers()
            self.session.join(peers, os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
            self.own_gradients = OwnGradients(peers, self._guarded)

    def make(self, program: Program | None, phase: str, what: str, where: Where, step: int | None = None) -> BadStep:
        self.join_job()
        session = self.session
        step = session.steps if step is None else step
        recorded = TorchRecordedStep(program, self.tape.recent_calls, self.optimizers, step, session.updates)
        update_site = self._where_updated(program.leaves).site if program else None
        return BadStep(
            recorded, Symptom(step, session.updates, phase, what, where.site, False, update_site=update_site)
        )

    def _where_updated(self, leaves: Sequence[Tensor]) -> Where:
        for leaf in (*leaves[-1:], *leaves[:1], *self.optimizers.weights()[:1]):
            write = self.tape.recent_calls.last_write(leaf)
            where = self.optimizers.where_updated(leaf) or (write and write.where)
            if where:
                return where
        return Where()

    def report(self, bad_step: BadStep, **changes: Any) -> None:
        self.pending = None
        self.session.diagnose(bad_step.recorded, replace(bad_step.symptom, **changes), self._prepared(bad_step))

    def report_fatal(self, bad_step: BadStep) -> None:
        """An update is about to take its gradients, in a run that has survived its finding."""
        self.session.diagnose_fatal(bad_step.recorded, bad_step.symptom, self._prepared(bad_step))

    def _prepared(self, bad_step: BadStep) -> finding.Amendment:
        bad_step.recorded.may_fetch_again()
        return finding.traced_to(lru_cache(maxsize=None)(partial(self._corrupter_of, bad_step)))

    def _corrupter_of(self, bad_step: BadStep, name: str) -> Facts | None:
        """The script may have written a weight since the last step, as a moving average or a renormalisation does."""
        weight = bad_step.recorded.corrupted_weights.get(name)
        program = None if weight is None else update_program.of_last_write(self.tape, weight)
        if program is None or not self.tape.recent_calls.is_since_last_step(program.calls[0]):
            return self.corrupted_buffers.get(name)
        where, step = program.calls[0].where, bad_step.symptom.step - 1
        write = self.make(program, "update", "an update left a weight that is not finite", where, step)
        runner = self.session.examine(write.recorded, replace(write.symptom, approximate=True))
        if runner.facts.failure is None or runner.facts.failure.kind not in (Kind.SINGULAR, Kind.OVERFLOW):
            return None
        plan.try_fixes(runner)
        return runner.facts

    def is_asked_to_join(self, wait: bool) -> bool:
        """Going on could leave this rank stuck in a collective, such as that of a gradient clip."""
        channel = self.session.channel
        if channel is None or self.session.finding is not None:
            return False
        if self.session.live is not None:
            return channel.is_asked_to_join(_REQUEST_SECONDS)
        self._requests_awaited += wait
        return channel.is_asked_to_join(_REQUEST_SECONDS * (wait and self._requests_awaited <= _MOST_REQUESTS_AWAITED))
