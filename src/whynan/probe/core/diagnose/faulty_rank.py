"""From each rank's account of a bad step to the rank that must explain it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

_PHASES = ("forward", "backward", "update")
# The lead rank's own step is at fault; the reduction is; or no rank can be named.
OWN, REDUCTION, UNPLACED = "own", "reduction", "unplaced"


@dataclass(frozen=True)
class RankReport:
    """What one rank knows of its own work. With no `step`, it did not get that far."""

    rank: int
    step: int | None = None
    loss: float | None = None
    # Before any reduction. None where that cannot be measured.
    gradient_norm: float | None = None
    phase: str = "backward"
    # Something else that is its own alone was bad, such as a buffer.
    saw_fault: bool = False
    # It waits for the decision. Otherwise it is stuck in a collective, and its listener speaks for it.
    present: bool = False
    fails_alone: bool | None = None
    # Other ranks' values enter its forward or backward pass, so a NaN there need not be its own.
    communicates: bool = False

    @property
    def is_bad(self) -> bool:
        return self.saw_fault or not math.isfinite((self.loss or 0) + (self.gradient_norm or 0))

    @property
    def is_faulty(self) -> bool:
        return bool(self.fails_alone) or (self.is_bad and not self.communicates)


@dataclass(frozen=True)
class FaultyRank:
    kind: str
    lead_rank: int
    size: int
    # Every rank waits at the same point, so they can run collectives.
    together: bool = False
    # Each rank's own gradients were measured, or it took no part.
    measured: bool = False
    faulty: list[int] = field(default_factory=list)
    unheard: list[int] = field(default_factory=list)
    present: list[int] = field(default_factory=list)


def rule(heard: Sequence[RankReport], size: int) -> FaultyRank:
    return replace(_blame(heard, size), present=[each.rank for each in heard if each.present])


def _blame(heard: Sequence[RankReport], size: int) -> FaultyRank:
    present = [each for each in heard if each.present]
    unheard = sorted(set(range(size)) - {each.rank for each in heard})
    together, first = len(present) == size, min(each.rank for each in present)
    bad = [each for each in heard if each.is_bad]
    faulty = [each for each in heard if each.is_faulty] or (bad if len(bad) == 1 else [])
    # A reentrant checkpoint can let the reduction finish before it is measured. Then all look bad, and none is.
    if len(bad) == size and all(_only_gradients_look_bad(each) for each in bad):
        return FaultyRank(REDUCTION, first, size, together)
    if faulty:
        earliest = min(map(_when, faulty))
        faulty = [each for each in faulty if _when(each)[0] == earliest[0] and each.phase != "update"] or faulty
        chosen = min(faulty, key=lambda each: (not each.present, not each.fails_alone, _when(each), each.rank))
        kind, lead_rank = (OWN, chosen.rank) if chosen.present else (UNPLACED, first)
        return FaultyRank(kind, lead_rank, size, together, faulty=sorted(each.rank for each in faulty), unheard=unheard)
    if bad:
        return FaultyRank(UNPLACED, first, size, together, unheard=unheard)
    measured = all(each.gradient_norm is not None or each.step is None for each in heard)
    return FaultyRank(REDUCTION, first, size, together, measured, unheard=unheard)


def _only_gradients_look_bad(rank_report: RankReport) -> bool:
    sound_forward = not rank_report.saw_fault and math.isfinite(rank_report.loss or 0)
    return sound_forward and rank_report.fails_alone is False and not rank_report.communicates


def _when(rank_report: RankReport) -> tuple[int, int]:
    return rank_report.step or 0, _PHASES.index(rank_report.phase)


def listed(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - 8:,} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
