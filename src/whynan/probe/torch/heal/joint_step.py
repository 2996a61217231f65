"""Heal a step of a model that is split among ranks. All of them take it again, through the script's own engine."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor

from ...core.base.errors import NotRun
from ...core.heal import remedy as actions
from ...core.heal.policy import HealedStep, SkippedUpdates
from ...core.heal.remedy import Remedy
from ...core.replay.changes import Change, WithoutSamples
from ...core.replay.muting import muted
from ...core.replay.protocols import RecordedStep
from ..base import compat, engines, internals, measure
from ..detect.buffers import copied_buffers
from ..diagnose.recorded_step import TorchRecordedStep
from ..record.pipeline import PipelineStep
from ..record.step import Step
from . import remedies
from .live_step import overwrite_outputs

_REDONE = (actions.WITHOUT_SAMPLES, actions.WIDEN, actions.KERNEL, actions.CPU)
_NOT_REDONE = (actions.SKIP, actions.LIMIT_RATE)


class JointLiveStep:
    """Made before the backward pass. `holders` are the weights whose `.grad` holds this rank's gradients."""

    is_shared = True

    def __init__(self, step: Step, skipped: SkippedUpdates, holders: list[Tensor], engine: Any = None) -> None:
        self.loss_scale: float | None = None
        # Runs a pipeline's step again, given how to change its tensors. Returns the loss.
        self.schedule: Callable[[Callable[[Tensor], Tensor]], float | None] | None = None
        # The bad pass was an earlier one of the accumulation.
        self.can_redo = True
        self._step, self._skipped, self._holders, self._engine = step, skipped, holders, engine
        skipped.cancel(self._updated())
        held = {} if engine else {id(weight): _gradient_of(weight) for weight in holders if weight.grad is not None}
        self._earlier = dict(zip(held, compat.copies_of(list(held.values())) if held else ()))
        self._recorded: TorchRecordedStep | None = None
        self._batch: Change | None = None
        self._is_redone = False

    def _updated(self) -> list[Tensor]:
        return [*self._holders, *self._step.leaves, *(engines.master_weights(self._engine) if self._engine else ())]

    def tailor(self, remedy: Remedy, recorded: RecordedStep) -> Remedy | None:
        if self._engine and engines.hides_gradients(self._engine):
            return None
        is_everywhere = remedy.action == actions.WIDEN and not (remedy.file or remedy.modules)
        can_redo = self.can_redo and remedy.action in _REDONE and not is_everywhere
        return remedy if can_redo or remedy.action == actions.SKIP else None

    def prepare(self, remedy: Remedy, recorded: RecordedStep, batch: Change | None) -> None:
        assert isinstance(recorded, TorchRecordedStep)
        self._is_redone = remedy.action not in _NOT_REDONE
        if self._is_redone and not self.can_redo:
            raise NotRun("the bad pass was an earlier one")
        if self._is_redone:
            recorded.program  # noqa: B018 (a rank with none must say so before the others begin)
        if remedy.action != actions.SKIP:
            remedies.install(remedy)
        self._recorded, self._batch = recorded, batch

    def commit(self) -> HealedStep | None:
        self._take_back()
        plans = _from_all_ranks((self._is_redone, *self._suspects()))
        if all(is_redone for is_redone, _, _ in plans):
            samples = sorted({each for _, found, ranks in plans if dist.get_rank() in ranks for each in found})
            with muted():
                loss = self._redo(samples)
            norm = measure.total(measure.read([], self._gradients())[1]) / (self.loss_scale or 1.0)
            # Gradients that overflow under a loss scale are the scaler's to skip.
            if all(_from_all_ranks(math.isfinite((loss or 0) + (0 if self.loss_scale else norm)))):
                return HealedStep(loss, norm)
            self._take_back()
        if not self._earlier:
            self._skipped.skip(self._updated())
        return None

    def _suspects(self) -> tuple[list[int], list[int]]:
        """Samples, and the ranks whose batches they are in."""
        recorded = self._recorded
        if recorded is None or not self._is_redone:
            return [], []
        samples = list(self._batch.samples) if isinstance(self._batch, WithoutSamples) else []
        with contextlib.suppress(NotRun):
            batch = recorded.batch()
            if not isinstance(self._step, PipelineStep):
                samples += [each for found in batch.nonfinite.values() for each in found] if not self._batch else []
                return samples, recorded.other_ranks.partners or [dist.get_rank()]
            return self._step.bad_samples(recorded.program, samples, batch.size), list(range(dist.get_world_size()))
        return [], []

    def _redo(self, samples: list[int]) -> float | None:
        if self.schedule is not None:
            return self.schedule(lambda tensor: _without(samples, tensor))
        assert self._recorded is not None
        result = self._recorded.redo_live(WithoutSamples(tuple(samples)) if samples else self._batch, self._backward)
        with torch.no_grad():
            overwrite_outputs(self._step, result)
        return result.loss

    def _backward(self, roots: list[Tensor], seeds: Sequence[Tensor | None]) -> None:
        scale = self.loss_scale or 1.0
        if self._engine:
            own_scale = getattr(self._engine.optimizer, "loss_scale", 1.0)
            self._engine.backward(roots[0] * (scale / own_scale), scale_wrt_gas=False)
        else:
            given = [torch.ones_like(root) if seed is None else seed for root, seed in zip(roots, seeds)]
            torch.autograd.backward(roots, [seed * scale for seed in given])

    def _gradients(self) -> list[Tensor]:
        held = [_gradient_of(weight) for weight in self._holders if weight.grad is not None]
        return held + (engines.taken_gradients(self._engine) if self._engine else [])

    def _take_back(self) -> None:
        with torch.no_grad():
            for gradient in self._gradients():
                gradient.zero_()
            for weight in self._holders:
                earlier = self._earlier.get(id(weight))
                if weight.grad is not None and earlier is not None and earlier.shape == _gradient_of(weight).shape:
                    _gradient_of(weight).copy_(earlier.nan_to_num(0, 0, 0))
            for buffer in reversed(list(copied_buffers(self._step.calls))):
                if buffer.before.shape == buffer.now.shape:
                    buffer.now.copy_(buffer.before)


def _gradient_of(weight: Tensor) -> Tensor:
    assert weight.grad is not None
    return internals.local_part(weight.grad).detach()


def _from_all_ranks(own: Any) -> list[Any]:
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, own)
    return found


def _without(samples: list[int], tensor: Tensor) -> Tensor:
    """Other samples take their places."""
    others = sorted(set(range(len(tensor) if tensor.dim() else 0)) - set(samples))
    if not (samples and others) or samples[-1] >= len(tensor):
        return tensor
    order = list(range(len(tensor)))
    for at, sample in enumerate(samples):
        order[sample] = others[at % len(others)]
    return tensor[order]
