"""Check each op of a replay: against the CPU, or against a second run of itself."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ....core.base.errors import NotRun
from ....core.replay.checked_replays import Found
from ....core.replay.op_checks import WELL_SCALED, AuditSchedule
from ....core.trace.graph import Op
from ...base import compat, devices, measure
from ...replay import host_ops, intercept
from ...replay.isolated_op import IsolatedOp

# The reference is worked out three times, and compared in float64.
_RUNS_FOR_A_CHECK = 8


def signature_of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaves = compat.tree_leaves((args, kwargs))
    return func, *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves)


class Auditor(AuditSchedule):
    def __call__(self, op: Op, isolated: IsolatedOp, outputs: list[Tensor | None], run: intercept.Run) -> None:
        if not devices.is_accelerator(isolated.device) or self._only not in (None, op.name):
            return
        is_due, is_new = self.admit(signature_of(isolated.func, isolated.args, isolated.kwargs))
        if not is_due:
            return
        if not self.has_time_for(
            _RUNS_FOR_A_CHECK * host_ops.seconds_for(isolated.func, isolated.args, isolated.kwargs)
        ):
            self.unchecked[f"{op.name} (too large)"] = None
            return
        try:
            sizes = [_largest_size(tensor) for tensor in isolated.inputs]
            if all(size == size for size in sizes):
                self._check(op, isolated, outputs)
            if is_new and not all(size <= WELL_SCALED for size in sizes):
                scaled = isolated.mapped(_WellScaled())
                self._check(op, scaled, scaled.outputs_in(run(scaled.func, *_copied(scaled))))
            self.checked += 1
        except (NotRun, RuntimeError):
            self.unchecked[op.name] = None

    def _check(self, op: Op, isolated: IsolatedOp, outputs: list[Tensor | None]) -> None:
        if not _same_as_cpu(isolated, outputs) and isolated.reference().objection_to(outputs):
            raise Found(op, isolated.kept_with(outputs))


def run_again(times: int, op: Op, isolated: IsolatedOp, outputs: list[Tensor | None], run: intercept.Run) -> None:
    isolated = isolated.copy()
    results = (isolated.run() for _ in range(times))
    again = next((each for each in results if not all(map(_nearly_equal, outputs, each))), None)
    if again is None:
        return
    # Atomic additions make sums differ from run to run, so one of the two must be wrong and not just different.
    try:
        reference = isolated.reference()
        broken = [each for each in (outputs, again) if reference.objection_to(each)]
    except NotRun:
        broken = [each for each in (outputs, again) if not all(out is None or measure.is_finite(out) for out in each)]
    if len(broken) == 1:
        raise Found(op, isolated.kept_with(broken[0]))


def _copied(isolated: IsolatedOp) -> tuple[tuple[Any, ...], dict[str, Any]]:
    copy = isolated.copy()
    return copy.args, copy.kwargs


def _same_as_cpu(isolated: IsolatedOp, outputs: list[Tensor | None]) -> bool:
    """Most ops pass this, and never need the slower reference."""
    try:
        return all(map(_nearly_equal, outputs, isolated.run_on_cpu()))
    except (RuntimeError, NotImplementedError):
        return False


def _nearly_equal(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None or one.shape != other.shape or one.dtype != other.dtype:
        return True
    one, other = one.detach().cpu(), other.detach().cpu()
    return torch.equal(one, other) or torch.allclose(one, other, 4 * torch.finfo(one.dtype).eps, 0, equal_nan=True)


def _largest_size(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.is_floating_point() and tensor.numel() else 0.0


class _WellScaled:
    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        # Between 0 and 1, inside the domain of nearly every op.
        drawn = 0.1 + 0.8 * torch.rand(value.shape, generator=self._generator, device=devices.CPU)
        return torch.empty_like(value).copy_(drawn)
