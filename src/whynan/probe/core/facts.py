"""Everything that was observed about a bad step. The verdict is a pure function of this."""

from __future__ import annotations

from dataclasses import dataclass, field

from .breakage import Breakage
from .history import Growth
from .lab import Batch, Sighting
from .origin import Origin

FINITE, NONFINITE, NOT_RUN = "finite", "nonfinite", "not_run"
REPLAY, WITHOUT_SAMPLES, RESET_STATE = "replay", "without_samples", "reset_state"


@dataclass(frozen=True)
class Experiment:
    name: str
    outcome: str
    detail: str = ""


@dataclass(frozen=True)
class Fix:
    summary: str
    code: str | None = None
    tried: bool = False
    verified: bool = False
    # What the trial showed, or why there was none.
    detail: str = ""


@dataclass
class Facts:
    sighting: Sighting
    growth: Growth
    origin: Origin | None = None
    breakage: Breakage | None = None
    batch: Batch = field(default_factory=Batch)
    samples: list[int] | None = None
    experiments: list[Experiment] = field(default_factory=list)
    fixes: list[Fix] = field(default_factory=list)
    # The loss in the wider dtype, where that replay came out finite.
    wide_loss: float | None = None

    def outcome(self, name: str) -> str:
        return next((done.outcome for done in self.experiments if done.name == name), NOT_RUN)

    @property
    def curing_dtype(self) -> str | None:
        return next((dtype for dtype in ("float32", "float64") if self.outcome(dtype) == FINITE), None)
