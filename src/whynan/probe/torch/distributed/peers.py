"""The core's `Peers` for torch.distributed, and this rank's own gradients before they are merged."""

from __future__ import annotations

import math
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...core.base.errors import NotRun
from ...core.diagnose.facts import Experiment
from ...core.distributed.lockstep import Lockstep
from ...core.replay.protocols import RecordedStep
from ..base import distributed_internals, engines, global_state, measure
from ..diagnose.recorded_step import TorchRecordedStep
from ..record.calls import modules_of, roots_of
from ..record.step import Step
from ..replay import sharding
from . import collective_check, joint_replay

_USUAL_TIMEOUT_SECONDS = 600.0
_BLOCKING_CODE = tuple(
    os.path.join(os.path.dirname(torch.__file__), *part.split("/"))
    for part in ("distributed", "autograd", "nn/parallel")
)


class TorchPeers:
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.timeout_seconds = distributed_internals.timeout_of(dist.group.WORLD) or _USUAL_TIMEOUT_SECONDS
        self.reduction, self.is_finishing_step = "all_reduce", False
        self._thread = threading.get_ident()
        self._is_asynchronous = "ccl" in dist.get_backend_config()

    def store(self) -> Any:
        return distributed_internals.default_store()

    def may_be_waiting(self) -> bool:
        """Asking a store whose host has exited prints a warning, so a rank that is merely busy does not ask."""
        if not distributed_internals.is_in_job():
            return False
        frame = self._innermost_frame()
        # NCCL's collectives return at once, and the rank then waits wherever it next reads a result.
        return self._is_asynchronous or (frame is not None and frame.f_code.co_filename.startswith(_BLOCKING_CODE))

    def _innermost_frame(self) -> Any:
        """A DTensor's collectives are waited for as ops."""
        frame = sys._current_frames().get(self._thread)
        return frame.f_back if frame is not None and frame.f_globals.get("__name__") == "torch._ops" else frame

    def is_blocked(self) -> bool:
        frame = self._innermost_frame()
        if frame is not None and frame.f_code.co_filename.startswith(_BLOCKING_CODE):
            return os.path.join("distributed", "checkpoint") not in frame.f_code.co_filename
        # The stream of a rank that waits for NCCL never empties.
        cards = [device for device in global_state.accelerators_met() if device.type == "cuda"]
        return self._is_asynchronous and not all(torch.cuda.default_stream(card).query() for card in cards)

    def try_alone(self, recorded: RecordedStep) -> tuple[bool | None, bool]:
        assert isinstance(recorded, TorchRecordedStep)
        try:
            if recorded.program.is_to_blame is not None:
                return recorded.program.is_to_blame, True
            if recorded.is_split:
                return None, False
            result = recorded.run()
        except NotRun:
            return None, recorded.communicates
        # The stand-ins for the others' values can make a fault of their own, so it must be the one that was seen.
        is_same_fault = not recorded.communicates or recorded.had_finite_loss == math.isfinite(result.loss or 0)
        return not result.finite and is_same_fault, recorded.communicates

    def lead(self, recorded: RecordedStep, lockstep: Lockstep) -> None:
        assert isinstance(recorded, TorchRecordedStep)
        joint_replay.lead(recorded, lockstep)

    def serve(self, recorded: RecordedStep, lockstep: Lockstep) -> Any:
        assert isinstance(recorded, TorchRecordedStep)
        return joint_replay.serve(recorded, lockstep)

    def first_to_fail(self, recorded: RecordedStep, lockstep: Lockstep) -> list[int]:
        assert isinstance(recorded, TorchRecordedStep)
        return joint_replay.first_to_fail(recorded, lockstep)

    def test_reduction(self, recorded: RecordedStep, own_norm: float | None) -> list[Experiment]:
        assert isinstance(recorded, TorchRecordedStep)
        return collective_check.test(recorded, own_norm)


class OwnGradients:
    """Their norms stay on the device until the step's one read."""

    def __init__(self, peers: TorchPeers, guarded: Callable[..., Any]) -> None:
        self._peers, self._guarded = peers, guarded
        self._norms: list[Tensor] | None = None
        self._hooks: list[Any] = []
        self._sees_sharding = False

    def expect(self, step: Step, root: Tensor) -> bool:
        """Returns whether the gradients that the pass leaves will be merged ones."""
        self._norms = None
        modules = modules_of(step.calls)
        wrappers = [module for module in modules if isinstance(module, nn.parallel.DistributedDataParallel)]
        if self.expect_shards(step, modules):
            return True
        if wrappers and not any(wrapper.gradient_as_bucket_view for wrapper in wrappers) and root.requires_grad:
            self._hooks = [distributed_internals.after_gradients_before_reduction(root, lambda: self._see_leaves(step))]
        return bool(wrappers) or any(map(sharding.is_foreign_engine, roots_of(step.calls)))

    def expect_shards(self, step: Step, modules: list[nn.Module]) -> bool:
        flat = engines.flat_weights(modules) if "torch.distributed.fsdp" in sys.modules else []
        if flat or any(map(distributed_internals.is_sharded_module, modules)):
            self._sees_sharding = self._sees_sharding or distributed_internals.on_sharded_reduction(self._see)
            self._hooks += [each.register_hook(lambda own: self._see([own])) for each in flat if each.requires_grad]
            self._peers.reduction, step.is_sharded = "reduce_scatter", True
        return step.is_sharded

    def _see_leaves(self, step: Step) -> None:
        self._see([leaf.grad for leaf in step.leaves if leaf.grad is not None])

    def _see(self, gradients: Sequence[Tensor]) -> None:
        self._norms = [*(self._norms or ()), *(self._guarded(measure.norms_on_device, gradients) or ())]

    def take(self) -> list[Tensor] | None:
        while self._hooks:
            self._hooks.pop().remove()
        norms, self._norms = self._norms, None
        return norms
