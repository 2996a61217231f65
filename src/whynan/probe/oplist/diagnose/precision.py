"""Replay with some ops in another dtype. A result is narrowed again where an op outside the scope takes it."""

from __future__ import annotations

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from ...core.base import source
from ...core.base.errors import NotRun
from ...core.replay.changes import SwapDtype, Upcast
from ...core.trace.graph import Role
from ..base import arrays
from ..base.nodes import Cell, Node, Place
from ..replay.walk import Baseline, Intervention, Proceed

_NARROWER = {"float32": ("float16", "bfloat16"), "float64": ("float16", "bfloat16", "float32")}
_SMALLEST_FLOAT16 = 6e-8


class Precision(Intervention):
    def __init__(self, change: Upcast | SwapDtype, baseline: Baseline, bfloat16: Any) -> None:
        self.left_narrow: dict[str, None] = {}
        self._change, self._baseline, self._bfloat16 = change, baseline, bfloat16
        is_swap = isinstance(change, SwapDtype)
        self._swaps = {change.old: "float32"} if isinstance(change, SwapDtype) else _widening(change.dtype)
        self._finish = arrays.rounded_to_bfloat16 if is_swap else lambda data: data

    def apply(self, proceed: Proceed, node: Node, inputs: list[Cell]) -> list[Cell]:
        declared = self._baseline.dtypes.get(node.key)
        dtypes = [*map(_declared, inputs), *(declared or ())]
        is_affected = arrays.OPAQUE not in dtypes and any(dtype in self._swaps for dtype in dtypes)
        if declared is None or node.is_random or not is_affected or not self._in_scope(node.place):
            return proceed(node, [self._narrowed(cell) for cell in inputs])
        wide = replace(node, compute=lambda operands, device, _: node.compute(operands, device, self._swaps))
        try:
            outputs = proceed(wide, [self._widened(cell, node) for cell in inputs])
        except NotRun as reason:
            outputs = proceed(node, [self._narrowed(cell) for cell in inputs])
            if _are_finite(inputs) and not _are_finite(outputs):
                raise reason
            self.left_narrow[node.name] = None
            return outputs
        for cell, dtype in zip(outputs, declared):
            cell.declared, cell.data = dtype, self._finish(cell.data) if dtype in self._swaps else cell.data
        return outputs

    def _in_scope(self, place: Place) -> bool:
        change = self._change
        if isinstance(change, SwapDtype) or not (change.modules or change.site):
            return True
        if change.modules:
            return any(fnmatchcase(place.module or "", pattern) for pattern in (change.modules, f"{change.modules}.*"))
        site, wanted = place.inner_site, change.site
        assert wanted is not None
        if change.whole_function and (wanted.file, wanted.function) in place.callers:
            return True
        if site is None or site.file != wanted.file:
            return False
        return site.function == wanted.function if change.whole_function else site.line == wanted.line

    def _narrowed(self, cell: Cell) -> Cell:
        dtype = _declared(cell)
        if arrays.dtype_of(cell.data) == dtype:
            return cell
        return replace(cell, data=cell.data.astype(self._bfloat16 if dtype == "bfloat16" else dtype))

    def _widened(self, cell: Cell, node: Node) -> Cell:
        dtype = self._swaps.get(_declared(cell))
        if dtype is None:
            return cell
        return replace(cell, data=np.asarray(_lost_epsilon(cell, node) or cell.data).astype(dtype, copy=False))


def _lost_epsilon(cell: Cell, node: Node) -> float | None:
    """`x + 1e-8` reaches a float16 graph as `x + 0`, and only the source still has the number."""
    is_constant = cell.given is not None and cell.given.role is Role.CONSTANT and _declared(cell) == "float16"
    if not (is_constant and node.kind in ("add", "maximum") and cell.data.shape == () and cell.data == 0):
        return None
    return source.tiny_literal(node.place.inner_site, _SMALLEST_FLOAT16) if node.place.inner_site else None


def _widening(dtype: str) -> dict[str, str]:
    return dict.fromkeys(_NARROWER[dtype], dtype)


def _declared(cell: Cell) -> str:
    return cell.declared or arrays.dtype_of(cell.data)


def _are_finite(cells: list[Cell]) -> bool:
    return all(arrays.is_finite(cell.data) for cell in cells)
