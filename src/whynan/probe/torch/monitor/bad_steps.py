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
from ...core.detect.symptom import Sighting
from ...core.diagnose import finding, plan
from ...core.diagnose.facts import Facts
from ...core.session import Session
from ...core.trace.failure_kinds import Kind
from ..base import distributed_internals
from ..diagnose.recorded_step import TorchLab
from ..distributed.peers import OwnGradients, TorchPeers
from ..record import update_program
from ..record.optimizers import Optimizers
from ..record.program import Program
from ..record.tape import Tape
from ..stop.training_state import Models

# How long, and how often, a rank with bad gradients waits to hear whether another has stopped over them.
_SUMMONS_SECONDS, _MOST_SUMMONS_AWAITED = 1.0, 4


@dataclass
class Suspect:
    lab: TorchLab
    sighting: Sighting


class Suspects:
    def __init__(self, session: Session, tape: Tape, optimizers: Optimizers, guarded: Callable[..., Any]) -> None:
        self.session, self.tape, self.optimizers, self._guarded = session, tape, optimizers, guarded
        # Bad gradients under a finite loss. They do harm only if an update takes them: the script may skip it.
        self.pending: Suspect | None = None
        # How each came by its NaN. A later finding may go back to one.
        self.spoiled_buffers: dict[str, Facts] = {}
        self.own_gradients: OwnGradients | None = None
        self.models = Models(optimizers)
        self._summons_awaited = 0

    def join_job(self) -> None:
        if self.session.rank is None and distributed_internals.is_in_job() and torch.distributed.get_world_size() > 1:
            peers = TorchPeers()
            self.session.join(peers, os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
            self.own_gradients = OwnGradients(peers, self._guarded)

    def make(self, program: Program | None, phase: str, what: str, where: Where, step: int | None = None) -> Suspect:
        self.join_job()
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
        self.session.diagnose(suspect.lab, replace(suspect.sighting, **changes), self._prepared(suspect))

    def report_fatal(self, suspect: Suspect) -> None:
        """An update is about to take its gradients, in a run that has survived its finding."""
        self.session.diagnose_fatal(suspect.lab, suspect.sighting, self._prepared(suspect))

    def _prepared(self, suspect: Suspect) -> finding.Amendment:
        suspect.lab.may_fetch_again()
        return finding.traced_to(lru_cache(maxsize=None)(partial(self._spoiler_of, suspect)))

    def _spoiler_of(self, suspect: Suspect, name: str) -> Facts | None:
        """The script may have written a weight since the last step, as a moving average or a renormalisation does."""
        weight = suspect.lab.spoiled_weights.get(name)
        program = None if weight is None else update_program.of_last_write(self.tape, weight)
        if program is None or not self.tape.ring.is_since_last_step(program.calls[0]):
            return self.spoiled_buffers.get(name)
        where, step = program.calls[0].where, suspect.sighting.step - 1
        write = self.make(program, "update", "an update left a weight that is not finite", where, step)
        bench = self.session.examine(write.lab, replace(write.sighting, approximate=True))
        if bench.facts.breakage is None or bench.facts.breakage.kind not in (Kind.SINGULAR, Kind.OVERFLOW):
            return None
        plan.try_fixes(bench)
        return bench.facts

    def is_summoned(self, wait: bool) -> bool:
        """Going on could leave this rank stuck in a collective, such as that of a gradient clip."""
        council = self.session.council
        if council is None or self.session.finding is not None:
            return False
        if self.session.patient is not None:
            return council.is_summoned(_SUMMONS_SECONDS)
        self._summons_awaited += wait
        return council.is_summoned(_SUMMONS_SECONDS * (wait and self._summons_awaited <= _MOST_SUMMONS_AWAITED))
