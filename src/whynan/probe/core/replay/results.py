"""What an adapter answers when it is asked about a step."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Callable

from ..base.locations import Site
from ..patches.syntax import Edit
from ..trace.graph import Op

# A sample is an outlier if its largest value is this many times the batch's median.
OUTLIER_FACTOR = 1e3


@dataclass(frozen=True)
class Outcome:
    finite: bool
    detail: str = ""
    loss: float | None = None
    gradient_norm: float | None = None


@dataclass(frozen=True)
class Trial:
    """Training with a fix."""

    # The loss and the gradient norm of each step.
    steps: list[tuple[float | None, float | None]]
    # The loss of a step that was sound, without the fix and with it.
    sound_step: tuple[float | None, float | None]


@dataclass(frozen=True)
class SetUp:
    """How the script trains the step's weights."""

    optimizer: str = ""
    made_at: Site | None = None
    # Of each group now, and the one that the optimizer was given.
    rates: tuple[float, ...] = ()
    base_rate: float | None = None
    clips: bool = False
    has_half_moments: bool = False
    model_called_at: Site | None = None


@dataclass(frozen=True)
class OpCheck:
    """One op, run many times on identical inputs."""

    op: Op
    runs: int
    broken: int
    # None if the CPU has no such kernel.
    cpu_sound: bool | None
    detail: str = ""
    reads_stale_memory: bool | None = None

    @property
    def comes_and_goes(self) -> bool:
        return 0 < self.broken < self.runs

    @property
    def is_faulty(self) -> bool:
        return self.comes_and_goes or bool(self.broken and self.cpu_sound)


@dataclass(frozen=True)
class Audit:
    checked: int
    unchecked: tuple[str, ...]
    # The first op that disagrees with the CPU.
    wrong: Op | None


@dataclass(frozen=True)
class Advice:
    """A change in the framework's own words, with code to paste where there is any."""

    summary: str
    code: str | None = None
    edits: tuple[Edit, ...] = ()
    remedy: dict[str, Any] | None = None
    # The replay that goes with it does not show that the advice works.
    is_untried: bool = False
    detail: str = ""


@dataclass(frozen=True)
class Switch:
    """`code` is the line to paste, and `apply` does the same for the length of a replay."""

    code: str
    apply: Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Batch:
    size: int = 0
    # Samples that hold NaN or Inf, for each input that has any, by the input's name.
    nonfinite: dict[str, list[int]] = field(default_factory=dict)
    # Samples that are finite, and orders of magnitude larger than the others.
    outliers: list[int] = field(default_factory=list)
