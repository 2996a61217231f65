"""What the core asks of an adapter: replay the bad step, with one thing changed."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Callable, Protocol, runtime_checkable

from ..base.errors import NotRun
from ..base.locations import Site
from ..data.sources import Delivery
from ..record.snapshots import Snapshot
from ..trace.graph import Op, Trace, Value
from .changes import Change, OnCpu, OtherBatch, OtherKernel, Rerun
from .results import Advice, Audit, Batch, OpCheck, Outcome, SetUp, Trial
from .templates import CodeTemplates


class RecordedStep(Protocol):
    """Each method leaves the live run as it found it, and may raise `NotRun`."""

    deadline: float

    @property
    def templates(self) -> CodeTemplates: ...

    def trace(self, on_cpu: OnCpu | None = None) -> Trace: ...

    def attempt(self, change: Change) -> Outcome: ...

    def batch(self) -> Batch: ...

    def advise(self, change: Change) -> Advice | None:
        """None if the change does not apply to this step."""

    def accelerator(self) -> str | None:
        """The device that the step runs on, unless that is the CPU."""

    def find_flaky_op(self, seconds: float, most_replays: int) -> tuple[Op | None, int]:
        """Replay until some op gives two different results on the same inputs. Also returns the count of repeats."""


@runtime_checkable
class DeviceChecks(Protocol):
    def try_op(self, op: Op) -> OpCheck: ...

    def try_upload(self, like: Value) -> OpCheck:
        """Copy known values of this shape and dtype from the host to the device."""

    def try_links(self, devices: list[str], like: Op) -> OpCheck:
        """Copy known values, as many as this op does, each way between every two devices."""

    def audit(self, seconds: float) -> Audit: ...

    def lone_gradient(self) -> Op | None:
        """The op behind the one gradient that a replay does not repeat, if it repeats all the others."""

    def other_kernels(self, op: Op) -> list[OtherKernel]: ...


@runtime_checkable
class CompilerChecks(Protocol):
    def miscompiled_op(self) -> Op | None: ...

    def compiled_site(self) -> Site | None: ...

    def optimisations(self) -> list[str]:
        """Those that can be switched off one by one."""


@runtime_checkable
class TakesBatches(Protocol):
    """Its `attempt` also takes an `OtherBatch`."""

    def deliveries(self, load: Callable[[Delivery], list[Any]]) -> list[Delivery]:
        """Those that fed the step, likeliest first. `load` gives one's arrays again."""

    def trace_of(self, batch: OtherBatch) -> Trace: ...

    def save_samples(self, stem: str, samples: list[int]) -> str:
        """For where no loader can name them. Returns the file's path."""


@runtime_checkable
class Reruns(Protocol):
    """It has the steps before it, and can train on them with updates."""

    def set_up(self) -> SetUp: ...

    def train_with(self, change: Change) -> Trial: ...

    def rerun(self, change: Rerun) -> dict[int, float]:
        """The losses by step, up to the first that is not finite."""

    def loss_with(self, snapshot: Snapshot) -> float | None:
        """Of this step, with the weights from then."""

    def extreme_samples(self, step: int) -> list[int]: ...

    def delivery_at(self, step: int) -> Delivery | None: ...

    def names_of_state(self) -> dict[Hashable, str]:
        """Of the weights and buffers, by their keys in the timeline."""


@runtime_checkable
class CapsuleWriter(Protocol):
    def save_capsule(self, folder: str, op: Op | None, manifest: dict[str, Any]) -> dict[str, Any]: ...


def lacking(recorded: RecordedStep) -> NotRun:
    """For an experiment that needs one of the optional abilities above."""
    return NotRun(getattr(recorded, "why_limited", "this framework's adapter cannot do that"))
