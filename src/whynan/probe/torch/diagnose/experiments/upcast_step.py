"""The whole step in a wider dtype. That takes several times its activations, which a full device has no room for."""

from __future__ import annotations

import contextlib
from functools import cached_property, partial
from typing import Any, Callable

import torch

from ....core.base.errors import NotRun, SoundInPart
from ....core.diagnose.plan import samples_where_it_broke
from ....core.replay.changes import Upcast
from ....core.trace.graph import Op, Trace
from ....core.trace.origin import find_origin
from ...base import devices, internals
from ...replay import intercept, low_memory
from ...replay.intervention import Intervention, Result
from ...replay.isolated_op import IsolatedOp
from ...replay.random_draws import Draws
from ...replay.replay import OutOfMemory, Replay
from ..tracing.tracer import Tracer
from .precision import LowMemory, Precision
from .samples import Layout
from .wide_on_cpu import LowMemoryOnCpu, PrecisionOnCpu

# A step whose ops make fewer numbers than this is widened whole at once.
_MANY_NUMBERS = 1 << 28
_PARTS_OF_A_BATCH = 8
_ASSERTING = ("binary_cross_entropy", "multinomial", "assert_async")


class Upcasting:
    def __init__(
        self,
        replay: Replay,
        run: Callable[[Intervention], Result],
        make_tracer: Callable[..., Tracer],
        layout: Callable[[], Layout],
        traced: Trace,
        draws: Draws,
        needs_cpu: Callable[[Upcast], bool],
    ) -> None:
        self._run, self._make_tracer, self._layout, self._draws = run, make_tracer, layout, draws
        is_whole = not replay.world.split.is_split
        self._has_large_weights = is_whole and any(map(low_memory.is_large, replay.world.parameters))
        self._is_large = is_whole and sum(value.size for op in traced.ops for value in op.outputs) >= _MANY_NUMBERS
        self._needs_cpu = needs_cpu
        self._faulty = _faulty_op(traced)

    def attempt(self, change: Upcast, had_finite_loss: bool) -> tuple[Result, str]:
        """A part of the step that stays broken settles it. One that is sound counts only if the whole does not fit."""
        part, which = None, ""
        with contextlib.suppress(NotRun):
            part, which = self._few_samples(change) if had_finite_loss else self._forward_pass(change)
        if part is not None and part.symptom is not None:
            return part, f"; {which}" * had_finite_loss
        is_sound, loss = part is not None and part.finite, part.loss if part and not had_finite_loss else None
        del part
        try:
            return self._whole(change), ""
        except OutOfMemory:
            if not is_sound:
                raise
        raise SoundInPart(f"{which}; the whole step did not fit in memory", loss)

    def _forward_pass(self, change: Upcast) -> tuple[Result, str]:
        return self._run(self._low_memory(change, self._draws, forward_only=True)), "the forward pass alone"

    def _whole(self, change: Upcast) -> Result:
        if self._has_large_weights:
            try:
                return self._check(self._low_memory(change, self._draws, forward_only=False))
            except OutOfMemory:
                raise
            except NotRun:  # `torch.func`, for one, refuses hooks on saved tensors
                pass
        return self._check((PrecisionOnCpu if self._needs_cpu(change) else Precision)(change, self._draws))

    def _low_memory(self, change: Upcast, draws: Draws, forward_only: bool) -> LowMemory:
        return (LowMemoryOnCpu if self._needs_cpu(change) else LowMemory)(change, draws, forward_only)

    def _check(self, intervention: Intervention) -> Result:
        intervention.keeps_gradients = False
        return self._run(intervention)

    def _few_samples(self, change: Upcast) -> tuple[Result, str]:
        if self._excerpt is None:
            raise NotRun("no few samples repeat the fault")
        samples, draws = self._excerpt
        result, is_same_fault = self._trace_on(
            samples, self._make_tracer(beneath=self._low_memory(change, draws, False))
        )
        if not (result.finite or is_same_fault):
            raise NotRun("so few samples have a fault of their own")
        return result, f"on {len(samples)} of {self._layout().size} samples, which repeat the fault"

    @cached_property
    def _excerpt(self) -> tuple[list[int], Draws] | None:
        """Samples on which the unchanged step breaks at the same op, and the random numbers that it then draws."""
        if not self._is_large or self._faulty is None:
            return None
        size = self._layout().size
        count = max(2, size // _PARTS_OF_A_BATCH)
        if 2 * count > size:
            return None
        samples = sorted([*dict.fromkeys([*samples_where_it_broke(self._faulty, size), *range(size)])][:count])
        tracer, draws = self._make_tracer(), Draws()
        tracer.op_hooks = [*tracer.op_hooks, draws.record]
        with contextlib.suppress(NotRun):
            return (samples, draws) if self._trace_on(samples, tracer)[1] else None
        return None

    def _trace_on(self, samples: list[int], tracer: Tracer) -> tuple[Result, bool]:
        tracer.narrow, tracer.op_hooks = partial(self._layout().only, samples), [*tracer.op_hooks, _rehearse]
        result = self._check(tracer)
        tracer.isolated_ops.clear()
        faulty = _faulty_op(tracer.trace)
        return result, bool(faulty and self._faulty and _place_of(faulty) == _place_of(self._faulty))


def _rehearse(proceed: intercept.Run, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An index may point at a sample that was cut. A CPU raises over that, and a GPU is lost to the process."""
    isolated = IsolatedOp(func, args, kwargs)
    takes_indices = any(tensor.dtype in (torch.int32, torch.int64) and tensor.dim() for tensor in isolated.inputs)
    may_assert = isolated.name in _ASSERTING or (takes_indices and not intercept.only_reshapes(func))
    if may_assert and devices.is_accelerator(isolated.device) and not internals.in_backward():
        isolated.run_on_cpu()
    return proceed(func, args, kwargs)


def _faulty_op(trace: Trace) -> Op | None:
    return find_origin(trace.symptom).op if trace.symptom else None


def _place_of(op: Op) -> tuple[object, ...]:
    return op.subject.name, op.phase, op.site, op.inner_site, op.module
