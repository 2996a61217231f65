"""Run a step's calls again. Each kernel gets a copy in place of any live tensor, so none is written or given a grad."""

from __future__ import annotations

import math
import time
import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ...core.base import signals
from ...core.base.errors import NotRun
from ...core.base.locations import Where, site_of
from ...core.replay.object_state import ObjectState
from ...core.replay.results import Outcome
from ...core.trace.graph import Input, Role, Value
from ...core.trace.origin import ALLOCATIONS
from ...oplist.base.nodes import Place
from ..base import internals, measure
from ..record.calls import Args, CallDispatcher, Function, Kwargs, mapped, tensors_in
from ..record.tape import Call, Held, Link, Step, results_of
from .interventions import Unchanged
from .sandbox import sandbox
from .tracer import StepTracer

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_ENGINES = ("FullyShardedDataParallel", "DeepSpeedEngine")


@dataclass
class Scene:
    """What all replays of a step share. Tensors and modules go by their ids."""

    dispatcher: CallDispatcher
    step: Step
    givens: dict[int, Input]
    paths: dict[int, str]

    @cached_property
    def objects(self) -> ObjectState:
        modules, passed = self.step.modules, [call.template for call in self.step.calls]
        return ObjectState([*modules, *passed, *internals.hooks_outside(modules)], (nn.Module,), "torch")


class Replay:
    def __init__(self, scene: Scene, change: Unchanged, deadline: float, tracer: StepTracer | None = None) -> None:
        self._scene, self._change, self._deadline, self._tracer = scene, change, deadline, tracer
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self._own: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._results: dict[Call, list[Tensor]] = {}
        self._where = Where()
        self._modules: list[str | None] = [None]
        self.symptom: Value | None = None

    def run(self) -> Outcome:
        with signals.deferred():
            return self._run()

    def _run(self) -> Outcome:
        step = self._scene.step
        if not step.goals or not all(step.goals) or any(call.template is None for call in step.calls):
            raise NotRun("the calls that led to it were not recorded")
        if any(type(module).__name__ in _ENGINES for module in step.modules):
            raise NotRun("the model is sharded")
        try:
            with sandbox(step.modules, self._scene.objects):
                for call in step.calls:
                    self._repeat(call)
                return self._judge([self._results[goal.call][goal.slot] for goal in step.goals if goal])
        except NotRun:
            raise
        except Exception as error:  # a missing kernel, a full device, or a check in the user's own code
            raise NotRun(f"the replay raised {type(error).__name__}: {error}".splitlines()[0]) from None
        finally:
            self._results.clear()
            self._stand_ins.clear()

    def _repeat(self, call: Call) -> None:
        self._where = call.where
        for state in call.modules:
            vars(state.module).update(state.fields)
            buffers = internals.buffers_of(state.module)
            for name, buffer in buffers.items():
                if buffer is not None:
                    buffers[name] = self._stand_in(state.buffers.get(name, buffer))
        args, kwargs = mapped(call.template, self._argument, (Link, Held))
        if call.random_state is not None:
            call.random_state.restore()
        torch.set_grad_enabled(True)
        internals.set_autocast(call.autocast, self._change.allows_autocast)
        with self._scene.dispatcher.lent_to(self):
            result = (
                self.module(call.func, args, kwargs) if call.modules else self.op(call.func, call.name, args, kwargs)
            )
        self._results[call] = [self._stand_in(tensor) for tensor in results_of(call.name, args, result)]

    def _argument(self, source: Link | Held) -> Tensor:
        if isinstance(source, Link):
            return self._results[source.call][source.slot]
        if not source.tensor.requires_grad and source.version != internals.version_of(source.tensor):
            raise NotRun("an input of the step was overwritten")
        return self._stand_in(source.tensor, source.left_graph)

    def _stand_in(self, tensor: Tensor, left_graph: bool = False) -> Tensor:
        if id(tensor) in self._own or tensor.grad_fn is not None:
            return tensor
        if id(tensor) not in self._stand_ins:
            values = self._scene.step.weights_then.get(id(tensor), tensor).detach()
            given = self._scene.givens.get(id(tensor)) or _guess_role(values)
            copied = self._change.given(values.clone(), given).requires_grad_(tensor.requires_grad or left_graph)
            copied = copied.clone() if left_graph else copied  # a leaf could not be written in place
            self._stand_ins[id(tensor)], self._own[id(copied)] = (tensor, copied), copied
            if self._tracer is not None:
                self._tracer.note_given(copied, given)
        return self._stand_ins[id(tensor)][1]

    def module(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        module, *inputs = args
        while isinstance(module, _WRAPPERS):
            module = module.module
        self._modules.append(self._scene.paths.get(id(module), type(module).__name__))
        try:
            return func(module, *inputs, **kwargs)
        finally:
            self._modules.pop()

    def op(self, func: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
        if time.monotonic() > self._deadline:
            raise NotRun("the time budget ran out")
        if name == "CheckpointFunction":  # its backward pass would reach the live weights
            return args[0](*args[2:])
        with self._scene.dispatcher.lent_to(None):
            args, kwargs = mapped((args, kwargs), self._stand_in)
            before = self._tracer and self._tracer.before(name, args, kwargs)
            result = self._change.run(func, name, args, kwargs)
            if name in ALLOCATIONS:  # freed memory now holds the NaNs of the bad step
                result.data.zero_()
            results = results_of(name, args, result)
            self._own.update((id(tensor), tensor) for tensor in results)
            if self._tracer and before and results:
                where = internals.where_called(stop_at=Replay._repeat).or_else(self._where)
                place = Place("forward", site_of(where.user), site_of(where.inner), self._modules[-1])
                self._tracer.after(name, place, before, results[:1] if result is None else tensors_in(result))
            return result

    def _judge(self, roots: list[Tensor]) -> Outcome:
        tracer, losses = self._tracer, [root for root in roots if root.numel() == 1]
        internals.set_autocast(internals.autocast_now(), is_allowed=False)
        values = measure.read(losses, [])[0]
        loss = sum(values) if values else None
        for root, value in zip(losses, values):
            if not math.isfinite(value):
                self.symptom = tracer.value_of(root) if tracer else None
                return Outcome(False, f"loss {loss}", loss)
        if tracer is not None:
            tracer.follow_backward(roots)
        leaves = internals.leaves_behind(roots)
        seeds: Any = [None if seed is None else seed.to(root) for seed, root in zip(self._scene.step.seeds, roots)]
        gradients = torch.autograd.grad(roots, leaves, seeds, retain_graph=True, allow_unused=True)
        bad = [leaf for leaf, g in zip(leaves, gradients) if g is not None and not measure.are_finite([g])]
        if bad:
            self.symptom = next(filter(None, map(tracer.gradient_of, bad)), None) if tracer else None
            return Outcome(False, f"{len(bad)} of {len(leaves)} gradients not finite", loss)
        return Outcome(True, "" if loss is None else f"loss {loss:.4g}", loss)


def _guess_role(tensor: Tensor) -> Input:
    """For one that the model keeps out of sight. The bad step itself may have put a NaN there."""
    values = internals.dense_part(tensor)
    is_corrupted = values.is_floating_point() and not bool((values.double() < math.inf).all())
    return Input(Role.UNTRACED if is_corrupted else Role.CONSTANT)
