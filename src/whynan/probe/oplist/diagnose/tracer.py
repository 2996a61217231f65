"""Turn a replay into the core's `Trace`."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, Callable

import numpy as np

from ...core.trace.failure_kinds import is_elementwise, is_matrix_op
from ...core.trace.graph import Op, Role, Value
from ...core.trace.plot_data import MAP_SIZE
from ..base import arrays
from ..base.nodes import CPU, Cell, Node
from ..replay.isolated_op import IsolatedOp
from ..replay.walk import Intervention, Proceed

Check = Callable[[Op, IsolatedOp], None]

_MOST_ISOLATED_BYTES = 1 << 30
_LARGEST_MATRICES = 1 << 22


class Tracer(Intervention):
    def __init__(self, check: Check | None = None) -> None:
        """`check` sees each op that can be run again."""
        self.ops: list[Op] = []
        self.keys: dict[Op, Hashable] = {}
        self.isolated_ops: dict[Op, IsolatedOp] = {}
        self._check = check
        self._latest: dict[Hashable, Op] = {}
        self._isolated_bytes = 0

    def given(self, cell: Cell, device: str) -> Cell:
        value_of(cell).on_accelerator = device != CPU
        return cell

    def apply(self, proceed: Proceed, node: Node, inputs: list[Cell]) -> list[Cell]:
        op = self._open(node, [value_of(cell) for cell in inputs])
        outputs = proceed(node, inputs)
        for cell in outputs:
            cell.value = _result_of(op, cell.data)
            op.outputs.append(cell.value)
        isolated = IsolatedOp(node, [cell.data for cell in inputs], [cell.data for cell in outputs])
        if op.makes_new_harm:
            _locate_failure(op, isolated)
        if is_matrix_op(op.kind) and inputs:
            op.condition = _condition_number(inputs[0].data)
        if isolated.is_repeatable and self._check is not None:
            self._check(op, isolated)
        elif isolated.is_repeatable and op.makes_new_harm and self._isolated_bytes < _MOST_ISOLATED_BYTES:
            self._isolated_bytes += isolated.size
            self.isolated_ops[op] = isolated
        return outputs

    def _open(self, node: Node, inputs: list[Value]) -> Op:
        place = node.place
        op = Op(len(self.ops), node.name, place.phase, inputs, node.name, kind=node.kind, device=node.device)
        op.site, op.inner_site, op.module, op.replica = place.site, place.inner_site, place.module, place.replica
        forward = self._latest.get(place.forward)
        op.forward = forward and forward.subject
        self.ops.append(op)
        self.keys[op], self._latest[node.key] = node.key, op
        return op


def value_of(cell: Cell) -> Value:
    if cell.value is None:
        cell.value = value = arrays.summarise(cell.data)
        value.bad_map = _bad_map(cell.data) if value.bad else []
        value.given, role = cell.given, cell.given and cell.given.role
        value.uses_weights, value.uses_batch = role in (Role.WEIGHT, Role.SLOT, Role.UNTRACED), role is Role.BATCH
    return cell.value


def _result_of(op: Op, data: Any) -> Value:
    value = arrays.summarise(data)
    value.producer, value.on_accelerator = op, op.device != CPU
    value.uses_weights = any(operand.uses_weights for operand in op.inputs)
    value.uses_batch = any(operand.uses_batch for operand in op.inputs)
    if value.dtype == arrays.OPAQUE:  # a list or an optional carries whatever was put into it
        value.nan, value.posinf, value.neginf = (
            int(any(getattr(operand, kind) for operand in op.inputs)) for kind in ("nan", "posinf", "neginf")
        )
    return value


def _locate_failure(op: Op, isolated: IsolatedOp) -> None:
    value, output = next((value, data) for value, data in zip(op.outputs, isolated.seen) if value.bad)
    if not arrays.is_float(output):
        return
    value.bad_map = _bad_map(output)
    broken = (np.isnan if value.nan else np.isinf)(arrays.numbers_of(output))
    if output.ndim:
        op.broken_rows = np.flatnonzero(broken.reshape(len(output), -1).any(1)).tolist()
    if is_elementwise(op.kind) and isolated.is_repeatable:
        at = np.unravel_index(np.argmax(broken), output.shape)
        op.broken_element = [float(np.broadcast_to(each, output.shape)[at]) for each in (*isolated.inputs, output)]


def _bad_map(data: Any) -> list[list[bool]]:
    bad = ~np.isfinite(arrays.numbers_of(data)).reshape(len(data) if data.ndim else 1, -1)
    for axis, most in enumerate(MAP_SIZE):
        bad = np.stack([part.any(axis) for part in np.array_split(bad, min(most, bad.shape[axis]), axis)], axis)
    return list(bad.tolist())


def _condition_number(matrices: Any) -> float | None:
    if not arrays.is_float(matrices) or matrices.ndim < 2 or not 0 < matrices.size <= _LARGEST_MATRICES:
        return None
    if not arrays.is_finite(matrices):
        return None
    singular_values = np.linalg.svd(matrices.astype(np.float64), compute_uv=False)
    ratios = singular_values[..., 0] / singular_values[..., -1]
    return float(np.where(np.isnan(ratios), math.inf, ratios).max())
