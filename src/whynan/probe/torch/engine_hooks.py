"""Where the probe enters the engines that run backward passes themselves. Each hook runs the original in any case."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any, Callable, Protocol

import torch
from torch import Tensor

from .base import internals
from .monitor.backward import Watch

Function = Callable[..., Any]


class Probe(Protocol):
    watch: Watch
    postponed: list[tuple[Any, ...]] | None

    def patch(self, owner: Any, name: str, wrap: Callable[[Function], Function]) -> None: ...
    def guarded(self, check: Function, *args: Any) -> Any: ...


def follow_deepspeed(probe: Probe, module: str) -> None:
    def wrap(original: Function) -> Function:
        def backward(*args: Any, **kwargs: Any) -> Any:
            passes: list[tuple[Any, ...]] = []
            outer, probe.postponed = probe.postponed, passes
            try:
                result = original(*args, **kwargs)
            finally:
                probe.postponed = outer
            for each in passes:
                probe.guarded(probe.watch.after_backward, *each)
            return result

        return backward

    probe.patch(sys.modules[module].DeepSpeedEngine, "backward", wrap)


def follow_pipelines(probe: Probe, module: str) -> None:
    schedules, stages = sys.modules[f"{module}.schedules"], sys.modules[f"{module}.stage"]
    for kind in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
        probe.patch(kind, "step", partial(_schedule_step, probe))
    if hasattr(stages._PipelineStageBase, "backward_maybe_with_nosync"):
        probe.patch(stages._PipelineStageBase, "backward_maybe_with_nosync", partial(_microbatch, probe))


def _schedule_step(probe: Probe, original: Function) -> Function:
    def step(schedule: Any, *args: Any, **kwargs: Any) -> Any:
        results = []

        def again(change: Callable[[Tensor], Tensor]) -> float | None:
            losses = kwargs["losses"] if kwargs.get("losses") is not None else []
            changed, options = internals.tree_map(
                lambda each: change(each) if isinstance(each, Tensor) else each, (args, {**kwargs, "losses": None})
            )
            with probe.watch.pipelines.unwatched():
                results.append(original(schedule, *changed, **{**options, "losses": losses}))
            return float(torch.stack(losses).detach().mean()) if losses else None

        probe.guarded(probe.watch.pipelines.before_schedule, again)
        try:
            results.append(original(schedule, *args, **kwargs))
        finally:
            probe.guarded(probe.watch.pipelines.after_schedule, bool(results))
        return results[-1]

    return step


def _microbatch(probe: Probe, original: Function) -> Function:
    def backward(stage: Any, *args: Any, **kwargs: Any) -> Any:
        # Releases before 2.6 pass no kind of backward pass, and a pass for the weights alone has `param_groups`.
        given = next((each for each in (*args, *kwargs.values()) if isinstance(each, dict)), {})
        if "input_values" in given and "param_groups" not in given:
            parts = (given[name] for name in ("stage_output", "output_grads", "input_values"))
            probe.guarded(probe.watch.pipelines.before_microbatch, stage, *parts)
        return original(stage, *args, **kwargs)

    return backward
