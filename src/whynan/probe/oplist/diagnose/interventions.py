"""Replays with a guard, finite masks, finite state, or ops on the CPU."""

from __future__ import annotations

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ...core.base.errors import NotRun
from ...core.replay.changes import GuardOp, OnCpu
from ...core.replay.guards import RIDGE, Bound, bound_for, number_in
from ...core.trace.graph import Role
from ..base import arrays
from ..base.nodes import CPU, Cell, Node
from ..replay.walk import Intervention, Proceed


class Guarded(Intervention):
    """The op's derivative reads the same operand, so it gets the guarded one too."""

    def __init__(self, change: GuardOp) -> None:
        bound = bound_for(change.op, change.variant)
        assert bound is not None
        self._bound, self._change = bound, change
        self._guarded: WeakKeyDictionary[Cell, tuple[Any, Cell]] = WeakKeyDictionary()

    def apply(self, proceed: Proceed, node: Node, inputs: list[Cell]) -> list[Cell]:
        op, place = self._change.op, node.place
        is_here = self._change.everywhere or (place.inner_site, place.module) == (op.inner_site, op.module)
        if place.forward is not None:
            kept = [self._guarded.get(cell, (None, cell)) for cell in inputs]
            inputs = [guarded if site == place.inner_site else cell for cell, (site, guarded) in zip(inputs, kept)]
        elif is_here and node.kind == op.kind and place.phase == op.phase:
            at = self._bound.operand
            guarded = Cell(_bounded(inputs[at].data, self._bound))
            self._guarded[inputs[at]] = place.inner_site, guarded
            inputs = [*inputs[:at], guarded, *inputs[at + 1 :]]
        return proceed(node, inputs)


def _bounded(data: Any, bound: Bound) -> Any:
    numbers = arrays.numbers_of(data) if arrays.is_float(data) else data
    if bound.ridge:
        numbers = numbers + RIDGE * np.diag(np.linspace(1, 2, data.shape[-1]))
    elif bound.shift:
        numbers = numbers + number_in(bound.shift)
    else:
        numbers = np.clip(numbers, number_in(bound.low or "-inf"), number_in(bound.high or "inf"))
    return np.asarray(numbers).astype(data.dtype)


class FinitelyMasked(Intervention):
    def given(self, cell: Cell, device: str) -> Cell:
        if not arrays.is_float(cell.data) or not np.isneginf(arrays.numbers_of(cell.data)).any():
            return cell
        floor = -1e4 if cell.data.dtype.name == "float16" else -1e9
        return replace(cell, data=np.asarray(np.maximum(arrays.numbers_of(cell.data), floor)).astype(cell.data.dtype))


class Filled(Intervention):
    """Gives finite values to the bad elements of what has one of these roles."""

    def __init__(self, *roles: Role) -> None:
        self._roles = roles

    def given(self, cell: Cell, device: str) -> Cell:
        if cell.given is None or cell.given.role not in self._roles or not arrays.is_float(cell.data):
            return cell
        numbers, is_variance = arrays.numbers_of(cell.data), cell.given.name.endswith(("_var", "variance"))
        is_sound = np.isfinite(numbers) & ((numbers >= 0) | (not is_variance))
        return replace(cell, data=np.where(is_sound, numbers, float(is_variance)).astype(cell.data.dtype))


class PinnedToCpu(Intervention):
    def __init__(self, change: OnCpu) -> None:
        self.left_on_device: dict[str, None] = {}
        self._change = change

    def apply(self, proceed: Proceed, node: Node, inputs: list[Cell]) -> list[Cell]:
        if node.device == CPU or node.is_random or not self._is_chosen(node, inputs):
            return proceed(node, inputs)
        try:
            return proceed(replace(node, device=CPU), inputs)
        except NotRun:
            self.left_on_device[node.name] = None
            return proceed(node, inputs)

    def _is_chosen(self, node: Node, inputs: list[Cell]) -> bool:
        faulty = self._change.op
        if faulty is None or node.name != faulty.name:
            return faulty is None
        shapes = [getattr(cell.data, "shape", ()) for cell in inputs]
        return self._change.every_shape or shapes == [value.shape for value in faulty.inputs]
