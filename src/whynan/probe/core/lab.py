"""What the core asks of an adapter: replay the bad step, with one thing changed."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Callable, Protocol, Union

from .sites import Site
from .trace import Op, Trace, Value

# A sample is an outlier if its largest value is this many times the batch's median.
OUTLIER_FACTOR = 1e3


class NotRun(Exception):
    """An experiment could not be made. The message says why."""


class SoundInPart(NotRun):
    """A part of the step came out finite, and the whole could not be run. That can tell a cause, but prove no fix."""

    def __init__(self, reason: str, loss: float | None) -> None:
        super().__init__(reason)
        self.loss = loss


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
class Widen:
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


@dataclass(frozen=True)
class FiniteMasks:
    """Mask with a large finite number in place of infinity."""


@dataclass(frozen=True)
class WithoutSamples:
    samples: tuple[int, ...]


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


Change = Union[
    AsItWas,
    Uncompiled,
    OnCpu,
    OneDevice,
    OtherKernel,
    Widen,
    SwapDtype,
    GuardOp,
    FiniteMasks,
    WithoutSamples,
    FillInputs,
    ResetState,
    OptimizerEpsilon,
    LowerRate,
]


@dataclass(frozen=True)
class Outcome:
    finite: bool
    detail: str = ""
    loss: float | None = None


@dataclass(frozen=True)
class Trial:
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


@dataclass(frozen=True)
class Sighting:
    """What the watch saw, before any experiment."""

    step: int
    updates: int
    phase: str
    what: str
    site: Site | None
    weights_hit: bool
    loss: float | None = None
    # The replay starts from state that had to be estimated, because the original was overwritten.
    approximate: bool = False
    # Where the script updates the weights of this step.
    update_site: Site | None = None
    # The loss alone was bad, so the next step can be fine again.
    can_recover: bool = False
    # The symptom is a gradient that other ranks had a share in.
    is_reduced: bool = False
    # Each bad gradient is a float16 sum over several passes, and holds Inf but no NaN.
    is_half_sum: bool = False


class Lab(Protocol):
    """Each method leaves the live run as it found it, and may raise `NotRun`."""

    deadline: float

    def trace(self, on_cpu: OnCpu | None = None) -> Trace: ...

    def accelerator(self) -> str | None:
        """The device that the step runs on, unless that is the CPU."""

    def try_op(self, op: Op) -> Trial: ...

    def try_upload(self, like: Value) -> Trial:
        """Copy known values of this shape and dtype from the host to the device."""

    def try_links(self, devices: list[str], like: Op) -> Trial:
        """Copy known values, as many as this op does, each way between every two devices."""

    def audit(self, seconds: float) -> Audit: ...

    def hunt(self, seconds: float, most_replays: int) -> tuple[Op | None, int]:
        """Replay until some op gives two different results on the same inputs. Also returns the count of repeats."""

    def lone_gradient(self) -> Op | None:
        """The op behind the one gradient that a replay does not repeat, if it repeats all the others."""

    def miscompiled_op(self) -> Op | None: ...

    def compiled_site(self) -> Site | None: ...

    def optimisations(self) -> list[str]:
        """Those of the compiler that can be switched off one by one."""

    def other_kernels(self, op: Op) -> list[OtherKernel]: ...

    def save_capsule(self, folder: str, op: Op | None, manifest: dict[str, Any]) -> dict[str, Any]: ...

    def attempt(self, change: Change) -> Outcome: ...

    def batch(self) -> Batch: ...

    def advise(self, change: Change) -> Advice | None:
        """None if the change does not apply to this step."""
