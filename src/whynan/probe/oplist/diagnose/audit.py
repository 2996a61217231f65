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
from ..replay.isolated_op import Specimen


class Auditor(AuditSchedule):
    def __call__(self, op: Op, specimen: Specimen) -> None:
        if op.device == CPU or self._only not in (None, op.name):
            return
        is_due, is_new = self.admit((op.name, *((value.shape, value.dtype) for value in op.inputs)))
        if not is_due:
            return
        try:
            if not any(value.nan for value in op.inputs):
                _check(op, specimen)
            if is_new and any(value.bad or value.magnitude > WELL_SCALED for value in op.inputs):
                scaled = Specimen(specimen.node, _well_scaled(specimen.inputs), [])
                scaled.seen = scaled.run()
                _check(op, scaled)
            self.checked += 1
        except NotRun:
            self.unchecked[op.name] = None


def _check(op: Op, specimen: Specimen) -> None:
    # Most ops pass the first test, and never need the slower reference.
    if not _nearly_equal(specimen.seen, specimen.run(CPU)) and specimen.reference().objection_to(specimen.seen):
        raise Found(op, specimen)


def run_again(times: int, op: Op, specimen: Specimen) -> None:
    results = (specimen.run() for _ in range(times))
    again = next((each for each in results if not _nearly_equal(specimen.seen, each)), None)
    if again is None:
        return
    # Atomic additions make sums differ from run to run, so one of the two must be wrong and not just different.
    try:
        reference = specimen.reference()
        broken = [each for each in (specimen.seen, again) if reference.objection_to(each)]
    except NotRun:
        broken = [each for each in (specimen.seen, again) if not all(map(arrays.is_finite, each))]
    if len(broken) == 1:
        raise Found(op, Specimen(specimen.node, specimen.inputs, broken[0]))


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
