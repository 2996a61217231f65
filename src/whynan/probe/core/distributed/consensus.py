"""One rank's part when a job meets a bad step: report, then explain the step or listen to the rank that does."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from typing import Any, Callable

from ..base.errors import NotRun
from ..base.formats import Finding
from ..diagnose.facts import FINITE, NONFINITE, NOT_RUN, REPLAY, Experiment
from ..diagnose.faulty_rank import OWN, REDUCTION, UNPLACED, FaultyRank, RankReport, listed
from ..diagnose.runner import ExperimentRunner
from ..replay.changes import AsItWas
from .channel import RankChannel, RankTimeout
from .lockstep import Lockstep

# One kernel or one compilation can overrun the lead rank's budget.
_OVERRUN_SECONDS = 60.0


class Consensus:
    def __init__(self, channel: RankChannel, runner: ExperimentRunner) -> None:
        self._channel, self._runner = channel, runner
        self._seconds = runner.seconds_left
        self.rank_report = RankReport(channel.rank)
        self.faulty_rank = FaultyRank(UNPLACED, channel.rank, channel.size)
        self._lockstep = Lockstep(channel, (), 0)
        self._silence: RankTimeout | None = None

    def open(self, is_proven: bool) -> bool:
        """Whether this rank is the one to explain the step. `is_proven`: its own experiments have shown a fault."""
        channel, symptom = self._channel, self._runner.facts.symptom
        own = channel.account_of(symptom.step)
        self.rank_report = replace(
            own,
            step=symptom.step,
            loss=own.loss if symptom.loss is None else symptom.loss,
            phase=symptom.phase,
            saw_fault=not symptom.is_reduced,
            present=True,
            fails_alone=is_proven or None,
        )
        try:
            channel.arrive(symptom.step)
            if not is_proven and self._seconds > 0 and (self.rank_report.is_bad or own.gradient_norm is None):
                fails, communicates = channel.peers.try_alone(self._runner.recorded)
                self.rank_report = replace(self.rank_report, fails_alone=fails, communicates=communicates)
            channel.send_report(self.rank_report)
            self.faulty_rank = channel.faulty_rank()
        except RankTimeout:
            others = [rank for rank in range(channel.size) if rank != channel.rank]
            kind, faulty = (OWN, [channel.rank]) if self.rank_report.is_faulty else (UNPLACED, [])
            self.faulty_rank = FaultyRank(kind, channel.rank, channel.size, faulty=faulty, unheard=others)
        self._runner.recorded.deadline = time.monotonic() + self._seconds
        self._lockstep = Lockstep(channel, self.faulty_rank.present, self._longest_wait())
        self._find_first_to_fail()
        self._runner.facts.faulty_rank, self._runner.facts.reduction = self.faulty_rank, channel.peers.reduction
        if self.leads:
            channel.peers.lead(self._runner.recorded, self._lockstep)
        return self.leads

    def _find_first_to_fail(self) -> None:
        """Ranks that work on one batch all see the bad value that one of them made."""
        if self.faulty_rank.kind != OWN or self._seconds <= 0:
            return
        first: list[int] = []
        if self.leads:
            try:
                with contextlib.suppress(RankTimeout):
                    first = self._channel.peers.first_to_fail(self._runner.recorded, self._lockstep)
            finally:
                self.release(first)
        else:
            first = self._serve() or []
        if first:
            self.faulty_rank = replace(self.faulty_rank, lead_rank=first[0], faulty=first)
            self._channel.hand_over(first[0])

    def release(self, word: Any = None) -> None:
        """The lead rank needs the others no longer. Each call ends one of their `_serve`."""
        with contextlib.suppress(RankTimeout):
            self._lockstep.end(word)

    def finish_experiments(self) -> None:
        self.release()
        self._lockstep.close()

    def _serve(self) -> Any:
        try:
            return None if self._silence else self._channel.peers.serve(self._runner.recorded, self._lockstep)
        except RankTimeout as silence:
            self._silence = silence
            return None

    @property
    def leads(self) -> bool:
        return self.faulty_rank.lead_rank == self._channel.rank

    def experiment_together(self, on_overrun: Callable[[], None]) -> None:
        """Every rank calls this. The collectives run only if all of them wait at the same point."""
        channel, runner, faulty_rank = self._channel, self._runner, self.faulty_rank
        if faulty_rank.kind != REDUCTION:
            return
        leads = self.leads
        if leads:
            runner.experiment(REPLAY, "replaying the step on this rank alone", AsItWas())
            self.release()
        else:
            self._serve()
        obstacle = self._obstacle()
        if obstacle is not None:
            runner.record("collective", NOT_RUN, obstacle)
            return
        channel.overrun = time.monotonic() + self._longest_wait(), on_overrun
        try:
            if leads:
                runner.announce("testing the collective with known values")
            own = channel.peers.test_reduction(runner.recorded, self.rank_report.gradient_norm)
            pooled = channel.pool("reduction", {done.name: [done.outcome, done.detail] for done in own})
            runner.facts.experiments += [_worst_of(done.name, pooled) for done in own if leads]
        except (NotRun, RankTimeout) as reason:
            runner.record("collective", NOT_RUN, str(reason))
        finally:
            channel.overrun = None

    def _obstacle(self) -> str | None:
        if self._silence is not None:
            return "the lead rank stopped answering"
        if self._seconds <= 0:
            return "the time budget ran out"
        return None if self.faulty_rank.together else "not every rank stopped at this step"

    def _longest_wait(self) -> float:
        return self._channel.within_timeout(self._seconds + self._runner.scan_seconds + _OVERRUN_SECONDS, 0.6)

    def announce(self, finding: Finding, activity: str | None, remedy: dict[str, Any] | None) -> None:
        with contextlib.suppress(RankTimeout):
            self._channel.put("finding", {"finding": finding, "activity": activity, "remedy": remedy})

    def all_agree(self, is_ready: bool) -> bool:
        """Every rank calls this, and gets the same answer."""
        try:
            return self._channel.vote(is_ready, self._longest_wait())
        except RankTimeout:
            return False

    def close(self) -> None:
        self._channel.begin_next_round()

    def listen(self, adopt: Callable[[Finding, str | None, dict[str, Any] | None], None]) -> str | None:
        """Returns what went wrong, if the lead rank did not finish."""
        try:
            self._serve()
            self._lockstep.close()
            if self._silence is not None:
                raise self._silence
            for word in self._channel.listen(self._longest_wait()):
                adopt(word["finding"], word["activity"], word["remedy"])
        except RankTimeout as silence:
            return f"Rank {self.faulty_rank.lead_rank} {silence} in mid-diagnosis, so this report is partial."
        return None


def _worst_of(name: str, pooled: list[dict[str, list[str]] | None]) -> Experiment:
    results = {rank: (each or {}).get(name, [NOT_RUN, "no answer"]) for rank, each in enumerate(pooled)}
    for outcome in (NONFINITE, NOT_RUN):
        ranks = [rank for rank, (seen, _) in results.items() if seen == outcome]
        if ranks:
            return Experiment(name, outcome, f"{results[ranks[0]][1]}, on {listed(ranks)}")
    return Experiment(name, FINITE, results[0][1])
