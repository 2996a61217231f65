"""The core's `RecordedStep`, with the experiments that change the step as a whole."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import nn

from ...core.base.errors import NotRun
from ...core.diagnose.fix_text import advise
from ...core.replay import op_checks
from ...core.replay.changes import AsItWas, Change, FillInputs, OnCpu, ResetState, Upcast, WithoutSamples
from ...core.replay.results import Advice, Batch, Outcome
from ...core.replay.templates import CodeTemplates
from ...core.trace.graph import SIXTEEN_BIT, Input, Op, Role, Trace
from ...core.trace.origin import Origin, find_origin
from ...oplist.diagnose.samples import Inputs
from ..base import internals
from ..record.calls import CallDispatcher
from ..record.tape import Step
from ..replay.interventions import Drawing, Draws, Filled, Moved, SamplesReplaced, Unchanged
from ..replay.replay import Replay, Scene
from ..replay.tracer import StepTracer, array_of

_NEEDS_UPGRADE = "it needs PyTorch 2.0 or later"
_TEMPLATES = CodeTemplates(
    at_least="{x}.clamp(min={low})",
    at_most="{x}.clamp(max={high})",
    between="{x}.clamp({low}, {high})",
    ridge="({x} + 1e-4 * torch.eye({x}.shape[-1]).to({x}))",
    finite_mask="x.masked_fill(mask, -1e9)  # -1e4 in float16",
    fill_missing="x = torch.nan_to_num(x, 0.0, 0.0, 0.0)",
    on_cpu="{op}(x.cpu()).to(x.device)",
    part_in={"float32": "x.float()", "float64": "x.double()"},
    modules={"torch": "torch"},
    all_in={"float32": "model.float()  # and no autocast", "float64": "model.double()  # and no autocast"},
)


class Torch1RecordedStep:
    why_limited, templates = _NEEDS_UPGRADE, _TEMPLATES

    def __init__(self, dispatcher: CallDispatcher, step: Step, weights: dict[int, bool]) -> None:
        """`weights` tells, for the id of each known weight, whether it was bad from the start."""
        self.deadline, self.step = math.inf, step
        self.origin: Origin | None = None
        self._dispatcher, self._weights = dispatcher, weights
        self._draws: Draws = {}
        self._ops: list[Op] = []
        self._inputs = Inputs()

    @cached_property
    def _scene(self) -> Scene:
        paths, givens = _name_modules(self.step), {}
        for call in self.step.calls:
            for held in call.held:
                if id(held.tensor) in self._weights or isinstance(held.tensor, nn.Parameter):
                    given = Input(Role.WEIGHT, bad_from_start=self._weights.get(id(held.tensor), False))
                elif held.is_computed:
                    given = Input(Role.UNTRACED, site=call.where.site)
                else:
                    given = Input(Role.BATCH, f"input {len(self._inputs.arrays)} of {call.name}", call.where.site)
                    if held.tensor.dim() and held.tensor.numel() and not held.tensor.is_sparse:
                        self._inputs.arrays[given.name] = array_of(held.tensor)
                givens[id(held.tensor)] = given
        for state in (state for call in self.step.calls for state in call.modules):
            path = paths[id(state.module)]
            givens.update({id(t): Input(Role.BUFFER, f"{path}.{name}") for name, t in state.buffers.items()})
            for name, weight in internals.parameters_of(state.module).items():
                from_start = self._weights.get(id(weight), False)
                givens[id(weight)] = Input(Role.WEIGHT, f"{path}.{name}", bad_from_start=from_start)
        return Scene(self._dispatcher, self.step, givens, paths)

    def _run(self, change: Unchanged) -> Outcome:
        return Replay(self._scene, change, self.deadline).run()

    def _traced(self) -> Trace:
        tracer = StepTracer()
        replay = Replay(self._scene, Unchanged(), self.deadline, tracer)
        replay.run()
        return Trace(tracer.ops, replay.symptom)

    def fails_again(self) -> bool:
        try:
            return not self._run(Unchanged()).finite
        except NotRun:
            return False

    def trace(self, on_cpu: OnCpu | None = None) -> Trace:
        trace = self._traced()
        if trace.symptom is not None and not self.fails_again():
            trace.symptom = None  # a fault that comes and goes is not one of the op's formula
        self._ops, self.origin = trace.ops, find_origin(trace.symptom) if trace.symptom else None
        return trace

    def accelerator(self) -> str | None:
        return next((str(leaf.device) for leaf in self.step.leaves if leaf.device.type != "cpu"), None)

    def find_flaky_op(self, seconds: float, most_replays: int) -> tuple[Op | None, int]:
        def differing_op(times: int) -> Op | None:
            pairs = (pair for _ in range(times) for pair in zip(self._ops, self._traced().ops))
            return next((again for first, again in pairs if not _agree(first, again)), None)

        if not self._ops:
            raise NotRun("the step could not be traced")
        return op_checks.find_flaky_op(differing_op, seconds, most_replays)

    def batch(self) -> Batch:
        return self._inputs.describe(self.origin)

    def attempt(self, change: Change) -> Outcome:
        if isinstance(change, AsItWas):
            return self._run(Unchanged())
        if isinstance(change, WithoutSamples):
            return self._run(SamplesReplaced(self.batch().size, change.samples))
        if isinstance(change, FillInputs):
            return self._run(Filled(Role.BATCH))
        if isinstance(change, ResetState):
            return self._run(Filled(Role.WEIGHT, Role.BUFFER))
        if change == OnCpu():
            if not self._ops or any(value.dtype in SIXTEEN_BIT for op in self._ops for value in op.outputs):
                raise NotRun("the CPU would not compute in the same dtypes")
            return self._moved(None)
        if isinstance(change, Upcast) and change == Upcast(change.dtype):
            return self._moved(getattr(torch, change.dtype))
        raise NotRun(_NEEDS_UPGRADE)

    def _moved(self, dtype: torch.dtype | None) -> Outcome:
        if not self._draws and self._run(Drawing(self._draws)).finite:
            self._draws.clear()
            raise NotRun("the step's random numbers could not be carried over")
        return self._run(Moved(self._draws, dtype))

    def advise(self, change: Change) -> Advice | None:
        return advise(change, self.origin, _TEMPLATES)


def _name_modules(step: Step) -> dict[int, str]:
    roots = list({id(call.modules[0].module): call.modules[0].module for call in step.calls if call.modules}.values())
    has_several = sum(next(root.parameters(), None) is not None for root in roots) > 1
    paths: dict[int, str] = {}
    for root in roots:
        label = type(root).__name__
        for path, module in root.named_modules(prefix=label * has_several):
            paths.setdefault(id(module), path or label)
    return paths


def _agree(first: Op, again: Op) -> bool:
    """Loosely, since atomic additions round differently each time."""
    return all(
        one.bad == other.bad and math.isclose(one.magnitude, other.magnitude, rel_tol=0.1, abs_tol=1e-3)
        for one, other in zip(first.outputs, again.outputs)
    )
