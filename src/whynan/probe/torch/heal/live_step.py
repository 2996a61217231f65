"""Redo the live step by a replay and hand the script its results, or take the step back."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...core.base.errors import NotRun
from ...core.heal import remedy as actions
from ...core.heal.policy import MOST_RETRIES, HealedStep, SkippedUpdates
from ...core.heal.remedy import Remedy
from ...core.replay.changes import Change
from ...core.replay.protocols import RecordedStep
from ..base import compat, measure
from ..base.active_remedies import COMPILED
from ..detect.buffers import Buffer, copied_buffers
from ..diagnose.recorded_step import TorchRecordedStep
from ..record.calls import modules_of
from ..record.step import Step
from ..replay.intervention import Result
from . import remedies


class TorchLiveStep:
    """Made before the backward pass, which adds its gradients to those of earlier passes."""

    def __init__(self, step: Step, skipped: SkippedUpdates) -> None:
        self.loss_scale: float | None = None
        self._step, self._skipped = step, skipped
        skipped.cancel(step.leaves)
        modules = modules_of(step.calls)
        self._wrappers = [module for module in modules if isinstance(module, nn.parallel.DistributedDataParallel)]
        self.is_ddp = bool(self._wrappers)
        self.is_shared = any(wrapper.require_backward_grad_sync for wrapper in self._wrappers)
        held = {id(leaf): leaf.grad for leaf in step.leaves if leaf.grad is not None}
        self._earlier = dict(zip(held, compat.copies_of(list(held.values())) if held else ()))
        self._result: Result | None = None

    def tailor(self, remedy: Remedy, recorded: RecordedStep) -> Remedy | None:
        assert isinstance(recorded, TorchRecordedStep)
        if remedy.action == actions.SKIP:
            return remedy
        if recorded.program.seeds is None and not recorded.program.goal_is_inside:
            return None
        names = dict.fromkeys(call.name.replace(COMPILED, "", 1) for call in recorded.program.compiled_calls())
        return replace(remedy, name=", ".join(names)) if remedy.action == actions.UNCOMPILED else remedy

    def prepare(self, remedy: Remedy, recorded: RecordedStep, batch: Change | None) -> None:
        assert isinstance(recorded, TorchRecordedStep)
        self._result = None
        if remedy.action == actions.SKIP:
            return
        if remedy.action != actions.WIDEN:
            remedies.install(remedy)
        if remedy.action == actions.LIMIT_RATE:
            return
        self._result = self._redo(remedy, recorded, batch)
        remedies.install(remedy)

    def _redo(self, remedy: Remedy, recorded: TorchRecordedStep, batch: Change | None) -> Result:
        """A faulty device can return finite garbage, so there two runs must agree."""
        accepted: list[HealedStep] = []
        for _ in range(MOST_RETRIES if recorded.accelerator() or remedy.action == actions.RETRY else 1):
            result = recorded.redo(remedy if remedy.action == actions.WIDEN else None, batch, self.loss_scale or 1.0)
            # Gradients that overflow under a loss scale are the scaler's to skip.
            if not (result.finite or (self.loss_scale and result.gradients and math.isfinite(result.loss or 0))):
                continue
            numbers = HealedStep(result.loss, _norm_of(result.gradients))
            if remedy.action != actions.RETRY or any(map(numbers.agrees_with, accepted)):
                return result
            accepted.append(numbers)
        raise NotRun(f"the redone step was bad too ({result.what or 'no two runs agreed'})")

    def commit(self) -> HealedStep | None:
        result, leaves = self._result, self._step.leaves
        with torch.no_grad():
            for leaf, gradient in zip(leaves, result.gradients if result else [None] * len(leaves)):
                self._set_gradient(leaf, gradient)
            for buffer in copied_buffers(self._step.calls):
                _restore(buffer, result.buffers.get(buffer.key) if result else None)
            if result is not None:
                overwrite_outputs(self._step, result)
            for wrapper in self._wrappers if self.is_shared else ():
                _average_gradients(wrapper)
        if result is None:
            self._skipped.skip(leaf for leaf in leaves if leaf.grad is not None and not leaf.grad.any())
            return None
        return HealedStep(result.loss, _norm_of([leaf.grad for leaf in leaves]) / (self.loss_scale or 1.0))

    def _set_gradient(self, leaf: Tensor, gradient: Tensor | None) -> None:
        """In place, since DDP's buckets or a fused optimizer may share its memory."""
        parts = [part.to(leaf) for part in (self._earlier.get(id(leaf)), gradient) if part is not None]
        if leaf.grad is not None and leaf.grad.layout is torch.strided:
            leaf.grad.zero_()
            for part in parts:
                leaf.grad.add_(part)
        elif leaf.grad is not None or parts:
            leaf.grad = sum(parts[1:], parts[0]) if parts else torch.zeros_like(leaf.grad)  # type: ignore[arg-type]


def warn_other_ranks(root: Tensor) -> None:
    """A bad loss can have finite gradients, and the others would update without this rank. NaN reaches them all."""
    if root.requires_grad and root.numel() == 1:
        zero_if_finite = root.detach() * 0
        root.register_hook(lambda seed: seed + zero_if_finite)


def overwrite_outputs(step: Step, result: Result) -> None:
    pairs = [
        (reference(), result.outputs.get(call.order, {}).get(slot))
        for call in step.calls
        for slot, reference in (call.outputs or {}).items()
    ]
    for live, redone in (*pairs, *zip(step.losses, (each for each in result.goal if each.numel() == 1))):
        if live is not None and redone is not None and live.shape == redone.shape and not live.is_leaf:
            with contextlib.suppress(RuntimeError):  # an expanded tensor takes no writes
                live.data.copy_(redone.detach())


def _restore(buffer: Buffer, redone: Tensor | None) -> None:
    is_usable = redone is not None and measure.is_finite(redone)
    values = redone if redone is not None and is_usable else buffer.before
    if values.shape == buffer.now.shape:
        buffer.now.copy_(values)


def _average_gradients(wrapper: nn.parallel.DistributedDataParallel) -> None:
    """The reduction that DDP made was of the bad gradients. A weight that no rank used has none on any."""
    size = dist.get_world_size(wrapper.process_group)
    for weight in wrapper.parameters():
        if weight.grad is not None:
            dist.all_reduce(weight.grad.div_(size), group=wrapper.process_group)


def _norm_of(gradients: Sequence[Tensor | None]) -> float:
    return measure.total(measure.read([], [each for each in gradients if each is not None])[1])
