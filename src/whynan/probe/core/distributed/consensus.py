"""One rank's part when a job meets a bad step: testify, then explain the step or listen to the rank that does."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from typing import Any, Callable

from ..base.errors import NotRun
from ..diagnose.facts import FINITE, NONFINITE, NOT_RUN, REPLAY, Experiment
from ..diagnose.faulty_rank import OWN, REDUCTION, UNPLACED, Ruling, Testimony, listed
from ..diagnose.runner import Bench
from ..replay.changes import AsItWas
from .channel import Council, Silence

# One kernel or one compilation can overrun the speaker's budget.
_OVERRUN_SECONDS = 60.0


class Hearing:
    def __init__(self, council: Council, bench: Bench) -> None:
        self._council, self._bench = council, bench
        self._seconds = bench.seconds_left
        self.testimony = Testimony(council.rank)
        self.ruling = Ruling(UNPLACED, council.rank, council.size)

    def open(self, is_proven: bool) -> bool:
        """Whether this rank is the one to explain the step. `is_proven`: its own experiments have shown a fault."""
        council, sighting = self._council, self._bench.facts.sighting
        own = council.account_of(sighting.step)
        self.testimony = replace(
            own,
            step=sighting.step,
            loss=own.loss if sighting.loss is None else sighting.loss,
            phase=sighting.phase,
            saw_fault=not sighting.is_reduced,
            present=True,
            fails_alone=is_proven or None,
        )
        try:
            council.arrive(sighting.step)
            if not is_proven and self._seconds > 0 and (self.testimony.is_bad or own.gradient_norm is None):
                fails, communicates = council.peers.try_alone(self._bench.lab)
                self.testimony = replace(self.testimony, fails_alone=fails, communicates=communicates)
            council.testify(self.testimony)
            self.ruling = council.ruling()
        except Silence:
            others = [rank for rank in range(council.size) if rank != council.rank]
            kind, guilty = (OWN, [council.rank]) if self.testimony.is_guilty else (UNPLACED, [])
            self.ruling = Ruling(kind, council.rank, council.size, guilty=guilty, unheard=others)
        self._bench.facts.ruling, self._bench.facts.reduction = self.ruling, council.peers.reduction
        self._bench.lab.deadline = time.monotonic() + self._seconds
        return self.speaks

    @property
    def speaks(self) -> bool:
        return self.ruling.speaker == self._council.rank

    def experiment_together(self, on_overrun: Callable[[], None]) -> None:
        """Every rank calls this. The collectives run only if all of them wait at the same point."""
        council, bench, ruling = self._council, self._bench, self.ruling
        speaks = self.speaks
        obstacle = self._obstacle()
        if obstacle is not None:
            if ruling.kind == REDUCTION and speaks:
                bench.experiment(REPLAY, "replaying the step on this rank alone", AsItWas())
                bench.record("collective", NOT_RUN, obstacle)
            return
        council.overrun = time.monotonic() + self._longest_wait(), on_overrun
        try:
            council.peers.gather_weights(bench.lab, keep=speaks)
            if ruling.kind != REDUCTION:
                return
            if speaks:
                bench.experiment(REPLAY, "replaying the step on this rank alone", AsItWas())
                bench.announce("testing the collective with known values")
            own = council.peers.test_reduction(bench.lab, self.testimony.gradient_norm)
            pooled = council.pool("reduction", {done.name: [done.outcome, done.detail] for done in own})
            bench.facts.experiments += [_worst_of(done.name, pooled) for done in own if speaks]
        except (NotRun, Silence) as reason:
            bench.record("collective" if ruling.kind == REDUCTION else "gather", NOT_RUN, str(reason))
        finally:
            council.overrun = None

    def _obstacle(self) -> str | None:
        if self._seconds <= 0:
            return "the time budget ran out"
        return None if self.ruling.together else "not every rank stopped at this step"

    def _longest_wait(self) -> float:
        return self._council.within_timeout(self._seconds + _OVERRUN_SECONDS, 0.6)

    def announce(self, finding: dict[str, Any], activity: str | None, remedy: dict[str, str] | None) -> None:
        with contextlib.suppress(Silence):
            self._council.put("finding", {"finding": finding, "activity": activity, "remedy": remedy})

    def all_agree(self, is_ready: bool) -> bool:
        """Every rank calls this, and gets the same answer."""
        try:
            return self._council.vote(is_ready, self._longest_wait())
        except Silence:
            return False

    def close(self) -> None:
        self._council.begin_next_hearing()

    def listen(self, adopt: Callable[[dict[str, Any], str | None, dict[str, str] | None], None]) -> str | None:
        """Returns what went wrong, if the speaker did not finish."""
        try:
            for word in self._council.listen(self._longest_wait()):
                adopt(word["finding"], word["activity"], word["remedy"])
        except Silence as silence:
            return f"Rank {self.ruling.speaker} {silence} in mid-diagnosis, so this report is partial."
        return None


def _worst_of(name: str, pooled: list[dict[str, list[str]] | None]) -> Experiment:
    results = {rank: (each or {}).get(name, [NOT_RUN, "no answer"]) for rank, each in enumerate(pooled)}
    for outcome in (NONFINITE, NOT_RUN):
        ranks = [rank for rank, (seen, _) in results.items() if seen == outcome]
        if ranks:
            return Experiment(name, outcome, f"{results[ranks[0]][1]}, on {listed(ranks)}")
    return Experiment(name, FINITE, results[0][1])
