"""The core's `RecordedStep`, for a step that can be walked op by op."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Callable

import numpy as np

from ...core.base.errors import NotRun
from ...core.base.files import private_file
from ...core.base.locations import Site
from ...core.data.sources import Delivery
from ...core.diagnose.fix_text import advise
from ...core.heal.policy import MOST_RETRIES, HealedStep
from ...core.replay.changes import (
    AsItWas,
    Change,
    FillInputs,
    FiniteMasks,
    GuardOp,
    LowerRate,
    OnCpu,
    OneDevice,
    OptimizerEpsilon,
    OtherBatch,
    OtherKernel,
    ResetState,
    StableForm,
    Standardised,
    SwapDtype,
    Uncompiled,
    Upcast,
    WithoutSamples,
)
from ...core.replay.checked_replays import CheckedReplays
from ...core.replay.guards import bound_for
from ...core.replay.results import Advice, Batch, OpCheck, Outcome
from ...core.replay.retraining import Retraining
from ...core.trace.graph import Op, Role, Trace, Value
from ...core.trace.origin import Origin, find_origin
from ..base import arrays
from ..base.nodes import CPU, Cell, Ending, Framework
from ..capsule import packing
from ..replay.isolated_op import IsolatedOp
from ..replay.walk import Baseline, Intervention, Replay, Step
from .audit import Auditor, run_again
from .interventions import Filled, FinitelyMasked, Guarded, PinnedToCpu
from .other_batch import BatchReplaced, find_delivery
from .precision import Precision
from .samples import Inputs, SamplesReplaced
from .tracer import Check, Tracer, value_of


@dataclass
class _Result:
    loss: float | None
    symptom: Cell | None
    what: str
    gradient_norm: float | None = None

    def outcome(self, remark: str = "") -> Outcome:
        detail = self.what or ("" if self.loss is None else f"loss {self.loss:.4g}")
        return Outcome(not self.what, detail + remark, self.loss, self.gradient_norm)


class OpListRecordedStep(CheckedReplays[IsolatedOp, _Result]):
    auditor, run_again = Auditor, run_again

    def __init__(self, framework: Framework, step: Step, updates: int, site: Site | None) -> None:
        super().__init__()
        self._framework, self._step, self._site = framework, step, site
        self._retraining = Retraining(step.train_afresh, updates)
        self.loss_scale = 1.0
        self.templates = framework.templates
        self._baseline = Baseline()
        self._inputs = Inputs()
        self._slots: dict[str, int] = {}
        self._devices: dict[str, None] = {}
        self._keys: dict[Op, Hashable] = {}
        self._origin: Origin | None = None

    def _walk(self, *interventions: Intervention) -> Ending:
        replay = Replay(self._baseline, self.deadline, *interventions)
        with _experimenting():
            ending = self._step.walk(replay)
        self._devices.update(replay.devices)
        return ending

    def _run(self, *interventions: Intervention) -> _Result:
        return self._judge(self._walk(*interventions))

    def _judge(self, ending: Ending) -> _Result:
        with _experimenting():
            loss = sum(float(cell.data.astype(np.float64).sum()) for cell in ending.losses) if ending.losses else None
            for noun, cells in {"loss": ending.losses, **ending.checked}.items():
                bad = [cell for cell in cells if not arrays.is_finite(cell.data)]
                if bad:
                    what = f"loss {loss}" if noun == "loss" else f"{len(bad)} of {len(cells)} {noun} not finite"
                    return _Result(loss, bad[0], what)
            ceiling = self._step.gradient_ceiling
            if ceiling is not None and (norm := arrays.norm(cell.data for cell in ending.gradients)) > ceiling:
                return _Result(loss, None, f"gradient norm {norm:.3g}")
            norm = arrays.norm(cell.data for cell in ending.checked.get("gradients", ()))
            return _Result(loss, None, "", norm / self.loss_scale)

    def redo(self, batch: Change | None) -> tuple[Ending, HealedStep]:
        """A faulty device can return finite garbage, so two runs must agree."""
        accepted: list[HealedStep] = []
        for _ in range(MOST_RETRIES):
            result = self._judge(ending := self._walk(self._intervention(batch or AsItWas())))
            numbers = HealedStep(result.loss, arrays.norm(cell.data for cell in ending.gradients))
            if not result.what and any(map(numbers.agrees_with, accepted)):
                return ending, numbers
            accepted += [] if result.what else [numbers]
        raise NotRun("no two runs of the step were finite and agreed")

    def trace(self, on_cpu: OnCpu | None = None) -> Trace:
        tracer = Tracer()
        result = self._run(tracer, self._inputs, *([PinnedToCpu(on_cpu)] if on_cpu else []))
        symptom = value_of(result.symptom) if result.symptom else None
        self._keys, self._origin = tracer.keys, find_origin(symptom) if symptom else None
        faulty = self._origin.op if self._origin else None
        self._isolated_ops.update((op, kept) for op, kept in tracer.isolated_ops.items() if op is faulty)
        return Trace(tracer.ops, symptom)

    def deliveries(self, load: Callable[[Delivery], list[Any]]) -> list[Delivery]:
        with _experimenting():
            delivery, self._slots = find_delivery(self._inputs.arrays, load) or (None, {})
        return [delivery] if delivery else []

    def trace_of(self, batch: OtherBatch) -> Trace:
        tracer = Tracer()
        result = self._run(tracer, self._intervention(batch))
        return Trace(tracer.ops, value_of(result.symptom) if result.symptom else None)

    def save_samples(self, stem: str, samples: list[int]) -> str:
        size = self.batch().size
        with private_file(stem + ".npz") as file:
            np.savez(
                file,
                **{f"input {name}": data[samples] for name, data in self._inputs.arrays.items() if len(data) == size},
            )
        return stem + ".npz"

    def _replay_with(self, check: Check | None, change: Intervention | None) -> _Result:
        return self._run(*([] if check is None else [Tracer(check)]), change or Intervention())

    def accelerator(self) -> str | None:
        if not self._devices:
            self._walk()
        faulty = [self._origin.op.device] if self._origin and self._origin.op else []
        return next((device for device in (*faulty, *self._devices) if device != CPU), None)

    def try_op(self, op: Op) -> OpCheck:
        if op not in self._isolated_ops:
            raise NotRun(f"{op.name} draws random numbers, or its inputs could not be kept")
        with _experimenting():
            return self._isolated_ops[op].op_check(op, self.deadline)

    def try_upload(self, like: Value) -> OpCheck:
        raise NotRun("copies to the device are not tested in this framework")

    def try_links(self, devices: list[str], like: Op) -> OpCheck:
        raise NotRun("copies between devices are not tested in this framework")

    def lone_gradient(self) -> Op | None:
        return None

    def miscompiled_op(self) -> Op | None:
        """Looking at a value can undo the optimisation that breaks it, so only ops with a singularity are watched."""
        suspects = {key: op for op, key in self._keys.items() if bound_for(op) and not any(v.bad for v in op.outputs)}
        peeked = self._compiled(peek=list(suspects)).peeked
        faulty = next((key for key in suspects if peeked.get(key) is False), None)
        if faulty is None:
            return None
        feeders = [self._keys[value.producer] for value in suspects[faulty].inputs if value.producer and not value.bad]
        return suspects[faulty] if all(self._compiled(peek=feeders).peeked.values()) else None

    def _compiled(self, without: str | None = None, peek: list[Hashable] | None = None) -> Ending:
        with _experimenting():
            return self._step.run_compiled(without, peek or ())

    def compiled_site(self) -> Site | None:
        return self._site

    def optimisations(self) -> list[str]:
        return list(self._step.optimisations)

    def other_kernels(self, op: Op) -> list[OtherKernel]:
        return [OtherKernel(name, op) for name in self._framework.switches_for(op)]

    def batch(self) -> Batch:
        with _experimenting():
            return self._inputs.describe(self._origin)

    def attempt(self, change: Change) -> Outcome:
        if isinstance(change, LowerRate):
            self._step.deadline = self.deadline
            with _experimenting():
                return self._retraining.attempt(change.divisor)
        if isinstance(change, Uncompiled) and change.only:
            return self._judge(self._compiled(change.only)).outcome()
        if isinstance(change, AsItWas) and self._step.uncompiled:
            return self._judge(self._compiled()).outcome()
        if isinstance(change, (OnCpu, OtherKernel)):
            return self._on_other_kernel(change)
        if isinstance(change, StableForm):  # it computes what the formula gives in a dtype that is wide enough
            change = Upcast("float64", site=change.site, whole_function=True)
        if isinstance(change, (Upcast, SwapDtype)):
            precision = Precision(change, self._baseline, self._framework.bfloat16)
            return self._run(precision).outcome(_listing("left narrow", precision.left_narrow))
        return self._run(self._intervention(change)).outcome()

    def _on_other_kernel(self, change: OnCpu | OtherKernel) -> Outcome:
        pinned = PinnedToCpu(change) if isinstance(change, OnCpu) else None
        switch = self._framework.switches_for(change.op)[change.name] if isinstance(change, OtherKernel) else None
        with switch.apply() if switch else contextlib.nullcontext():
            result = self._with_other_kernels(pinned)
        left = pinned.left_on_device if pinned else {}
        result = result or _Result(None, None, "still disagrees with the CPU")
        outcome = result.outcome(_listing("left on the device", left))
        if isinstance(change, OnCpu):
            change.check_moved(left, self._origin.op if self._origin and not outcome.finite else None)
        return outcome

    def _intervention(self, change: Change) -> Intervention:
        if isinstance(change, GuardOp):
            return Guarded(change)
        if isinstance(change, WithoutSamples):
            return SamplesReplaced(self.batch().size, change.samples)
        if isinstance(change, OtherBatch):
            return BatchReplaced(change, self._inputs.arrays, self._slots)
        if isinstance(change, FiniteMasks):
            return FinitelyMasked()
        if isinstance(change, FillInputs):
            return Filled(Role.BATCH)
        if isinstance(change, ResetState):
            return Filled(Role.WEIGHT, Role.BUFFER, Role.SLOT)
        if isinstance(change, Standardised):
            raise NotRun("this framework's inputs are not standardised in a replay")
        if isinstance(change, OneDevice):
            raise NotRun("the replicas are a fixed part of the recorded step")
        return Intervention()

    def advise(self, change: Change) -> Advice | None:
        if isinstance(change, Uncompiled):
            return self._step.optimisations[change.only] if change.only else self._step.uncompiled
        if isinstance(change, OtherKernel):
            code = self._framework.switches_for(change.op)[change.name].code
            return Advice(f"Use another kernel ({change.name}).", code)
        if isinstance(change, OptimizerEpsilon) or (isinstance(change, OnCpu) and not self.accelerator()):
            return None
        return advise(change, self._origin, self._framework.templates)

    def save_capsule(self, folder: str, op: Op | None, manifest: dict[str, Any]) -> dict[str, Any]:
        isolated = self._isolated_ops.get(op) if op else None
        manifest = {**manifest, "recorded": {**manifest["recorded"], "gradient_ceiling": self._step.gradient_ceiling}}
        return packing.save(folder, manifest, self._framework, isolated, self._walk, self.accelerator() or CPU)


@contextlib.contextmanager
def _experimenting() -> Iterator[None]:
    """NumPy must neither warn of the NaNs that are being studied nor raise, whatever the script has asked of it."""
    try:
        with np.errstate(all="ignore"):
            yield
    except MemoryError:
        raise NotRun("it ran out of memory") from None


def _listing(label: str, names: dict[str, None]) -> str:
    return f"; {label}: {', '.join(names)}" if names else ""
