"""The core's `Lab` for PyTorch."""

from __future__ import annotations

import math
from functools import cached_property

from torch import Tensor, nn

from ..core import lab
from ..core.lab import Advice, Batch, Change, NotRun, Outcome
from ..core.origin import Origin, find_origin
from ..core.sites import Where
from ..core.trace import Given, Role, Trace
from . import advice, guards, measure
from .draws import Draws
from .optimizers import Optimizers
from .program import Program
from .recast import Recast
from .replay import Intervention, Replay, Result
from .retrain import Retraining
from .ring import Ring
from .samples import InputsFilled, Layout, SamplesReplaced
from .state import StateReset
from .tracer import Tracer
from .update import Update

# Small enough that no loss scale overflows, while 0 times Inf is still NaN.
_TINY_SEED = 2.0**-10


class TorchLab:
    """With no program, every experiment is `NotRun`."""

    def __init__(self, program: Program | None, ring: Ring, optimizers: Optimizers, step: int, updates: int) -> None:
        self.deadline = math.inf
        self._program = program
        self._ring = ring
        self._optimizers = optimizers
        self._step, self._updates = step, updates
        self._draws = Draws()
        self._origin: Origin | None = None

    @property
    def program(self) -> Program:
        if self._program is None or not self._program.calls:
            raise NotRun("the calls that led to it were not recorded")
        return self._program

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self.program)

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self.program)

    @cached_property
    def _retraining(self) -> Retraining:
        return Retraining(self._replay, self._optimizers, self._updates)

    def run(self, intervention: Intervention | None = None) -> Result:
        self._replay.deadline = self.deadline
        return self._replay.run(intervention)

    def trace(self) -> Trace:
        self._draws = Draws()
        tracer = Tracer(self._describe_state)
        tracer.op_hooks = [*tracer.op_hooks, self._draws.record]
        self.run(tracer)
        self._origin = find_origin(tracer.trace.symptom) if tracer.trace.symptom else None
        return tracer.trace

    def _describe_state(self, tensor: Tensor, role: Role, name: str) -> Given:
        if measure.is_finite(tensor):
            return Given(role, name)
        written_by, where = self._ring.writer_of(tensor) or (None, Where())
        from_start = self._step == 0 or id(tensor) in self._optimizers.bad_from_start
        return Given(role, name, where.site, written_by, from_start)

    def fails_at_any_loss_scale(self) -> bool:
        intervention = Intervention()
        intervention.seed_factor = _TINY_SEED
        try:
            return not self.run(intervention).finite
        except NotRun:
            return False

    def shows_nonfinite(self) -> bool:
        try:
            return self.trace().symptom is not None
        except NotRun:
            return False

    def name_of(self, module: nn.Module, attribute: str) -> str:
        return self._replay.world.name_of(module, attribute)

    def batch(self) -> Batch:
        return self._layout.describe()

    def attempt(self, change: Change) -> Outcome:
        if isinstance(change, lab.LowerRate):
            return self._retraining.attempt(change.divisor)
        if isinstance(change, lab.OptimizerEpsilon):
            update = self.program.calls[0].func
            update.overrides = {"eps": change.value}
            try:
                result = self.run()
            finally:
                update.overrides = {}
        elif isinstance(change, lab.WithoutSamples):
            try:
                result = self.run(SamplesReplaced(self._layout, change.samples))
            except NotRun:
                result = self.run(SamplesReplaced(self._layout, change.samples, in_data_code=True))
        else:
            result = self.run(self._intervention(change))
        detail = result.what or ("" if result.loss is None else f"loss {result.loss:.4g}")
        return Outcome(result.finite, detail, result.loss)

    def _intervention(self, change: Change) -> Intervention:
        if isinstance(change, (lab.Widen, lab.SwapDtype)):
            return Recast(change, self._draws)
        if isinstance(change, lab.GuardOp):
            guard = guards.guard_for(change.op)
            assert guard is not None
            return guards.Guarded(change, guard)
        if isinstance(change, lab.FiniteMasks):
            return guards.FinitelyMasked()
        if isinstance(change, lab.FillInputs):
            return InputsFilled()
        if isinstance(change, lab.ResetState):
            return StateReset()
        plain = Intervention()
        plain.prepares_batch = self.program.is_update or self.program.seeds is None
        return plain

    def advise(self, change: Change) -> Advice | None:
        if self._program is None or not self._program.calls:
            return None
        if isinstance(change, lab.OptimizerEpsilon):
            update = self._program.calls[0].func
            epsilon = update.settings.get("eps") if isinstance(update, Update) else None
            if not isinstance(epsilon, (int, float)) or epsilon >= change.value:
                return None
        op = self._origin and self._origin.op
        return advice.advise(
            change, self._origin, op.device.partition(":")[0] if op else "cpu", self._program.is_update
        )
