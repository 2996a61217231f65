"""Check each op of a replay: against the CPU, or against a second run of itself."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...core.base.errors import NotRun
from ...core.replay.checked_replays import Found
from ...core.replay.op_checks import WELL_SCALED, AuditSchedule
from ...core.trace.graph import Op
from ..base import arrays
from ..base.nodes import CPU
from ..replay.isolated_op import IsolatedOp


class Auditor(AuditSchedule):
    def __call__(self, op: Op, isolated: IsolatedOp) -> None:
        if op.device == CPU or self._only not in (None, op.name):
            return
        is_due, is_new = self.admit((op.name, *((value.shape, value.dtype) for value in op.inputs)))
        if not is_due:
            return
        try:
            if not any(value.nan for value in op.inputs):
                _check(op, isolated)
            if is_new and any(value.bad or value.magnitude > WELL_SCALED for value in op.inputs):
                scaled = IsolatedOp(isolated.node, _well_scaled(isolated.inputs), [])
                scaled.seen = scaled.run()
                _check(op, scaled)
            self.checked += 1
        except NotRun:
            self.unchecked[op.name] = None


def _check(op: Op, isolated: IsolatedOp) -> None:
    # Most ops pass the first test, and never need the slower reference.
    if not _nearly_equal(isolated.seen, isolated.run(CPU)) and isolated.reference().objection_to(isolated.seen):
        raise Found(op, isolated)


def run_again(times: int, op: Op, isolated: IsolatedOp) -> None:
    results = (isolated.run() for _ in range(times))
    again = next((each for each in results if not _nearly_equal(isolated.seen, each)), None)
    if again is None:
        return
    # Atomic additions make sums differ from run to run, so one of the two must be wrong and not just different.
    try:
        reference = isolated.reference()
        broken = [each for each in (isolated.seen, again) if reference.objection_to(each)]
    except NotRun:
        broken = [each for each in (isolated.seen, again) if not all(map(arrays.is_finite, each))]
    if len(broken) == 1:
        raise Found(op, IsolatedOp(isolated.node, isolated.inputs, broken[0]))


def _nearly_equal(ones: list[Any], others: list[Any]) -> bool:
    return all(
        np.allclose(arrays.numbers_of(a), arrays.numbers_of(b), 4 * arrays.ROUNDING[a.dtype.name], 0, equal_nan=True)
        for a, b in zip(ones, others)
        if arrays.is_float(a) and a.shape == b.shape
    )


def _well_scaled(inputs: list[Any]) -> list[Any]:
    """Between 0 and 1, inside the domain of nearly every op."""
    draw = np.random.RandomState(0).uniform
    return [np.asarray(draw(0.1, 0.9, x.shape)).astype(x.dtype) if arrays.is_float(x) else x for x in inputs]
