"""Each thing that a replay can change."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Union

from ..base.errors import NotRun
from ..base.locations import Site
from ..data.sources import Delivery
from ..record.snapshots import Snapshot
from ..trace.graph import Op


@dataclass(frozen=True)
class AsItWas:
    """Change nothing but, given a seed, the random numbers."""

    seed: int | None = None


@dataclass(frozen=True)
class Uncompiled:
    """Without the compiler; or with it, but without `only` one of its optimisations."""

    seed: int | None = None
    only: str | None = None


@dataclass(frozen=True)
class OnCpu:
    """Compute an op on the CPU, at its own shapes or at all; with no op, the whole step."""

    op: Op | None = None
    every_shape: bool = False

    def check_moved(self, left_on_device: Collection[str], failing_op: Op | None) -> None:
        """A step that still fails says nothing of the CPU, if the op at which it fails did not run there."""
        op = self.op or failing_op
        if op is not None and left_on_device and (self.op or op.name in left_on_device):
            raise NotRun(f"{op.name} has no kernel for the CPU")


@dataclass(frozen=True)
class OneDevice:
    """Keep every replica and every layer on the first device."""


@dataclass(frozen=True)
class OtherKernel:
    """A switch of the framework that gives this op another kernel on the same device."""

    name: str
    op: Op


@dataclass(frozen=True)
class Upcast:
    """Compute in a wider dtype: in modules whose path matches, at a line or in its function, or else everywhere."""

    dtype: str
    modules: str | None = None
    site: Site | None = None
    whole_function: bool = False


@dataclass(frozen=True)
class SwapDtype:
    old: str
    new: str


@dataclass(frozen=True)
class GuardOp:
    """Keep an op away from its singularity, at its own site or wherever the step calls it."""

    op: Op
    everywhere: bool = False
    # Which of the op's bounds.
    variant: int = 0


@dataclass(frozen=True)
class StableForm:
    """Write the formula at the site, and those like it in the same function, in an equal and stable form."""

    site: Site
    op: Op


@dataclass(frozen=True)
class Standardised:
    """Give the inputs a mean of 0 and a spread of 1."""


@dataclass(frozen=True)
class FiniteMasks:
    """Mask with a large finite number in place of infinity."""


@dataclass(frozen=True)
class WithoutSamples:
    samples: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class OtherBatch:
    """Other arrays in the place of those that a loader delivered."""

    delivery: Delivery
    arrays: list[Any]


@dataclass(frozen=True)
class FillInputs:
    """Replace NaN and Inf in the batch by 0."""


@dataclass(frozen=True)
class ResetState:
    """Give ordinary values to the bad elements of weights, buffers, optimizer state and fresh allocations."""


@dataclass(frozen=True)
class OptimizerEpsilon:
    value: float


@dataclass(frozen=True)
class LowerRate:
    """Train again from the first weights, with the learning rate divided."""

    divisor: float


@dataclass(frozen=True, eq=False)
class Rerun:
    """Train on from a snapshot, through the step `onset` and at least so many updates beyond it."""

    snapshot: Snapshot
    onset: int
    updates: int
    skips_onset: bool = False
    without_samples: tuple[int, ...] = ()
    # The rate is also kept from going below 0.
    highest_rate: float | None = None
    only_new_weights: bool = False
    epsilon: float | None = None
    clip: float | None = None
    in_train_mode: bool = False


Change = Union[
    AsItWas,
    Uncompiled,
    OnCpu,
    OneDevice,
    OtherKernel,
    Upcast,
    SwapDtype,
    GuardOp,
    StableForm,
    Standardised,
    FiniteMasks,
    WithoutSamples,
    OtherBatch,
    FillInputs,
    ResetState,
    OptimizerEpsilon,
    LowerRate,
]
