"""Check weights that are updated outside the step, as soon as the last of them is written."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

from ..core.oplist.monitor import Monitor
from ..core.sites import Where
from . import functions, internals, measure
from .functions import Function


class Updates:
    def __init__(self, monitor: Monitor) -> None:
        self.weight_norm: float | None = None
        self.where = Where()
        self._monitor = monitor
        self._weights: Sequence[tuple[Any, Any]] = ()
        self._kept: list[tuple[Any, Any]] = []
        self._awaited: set[int] = set()
        self._is_unchecked = False
        self._written_arguments: dict[str, list[int]] = {}

    @property
    def is_awaiting(self) -> bool:
        return bool(self._awaited)

    def expect(self, weights: Sequence[tuple[Any, Any]], undo: bool = False) -> None:
        """Each weight is a handle and a dtype. With `undo`, they get their present values back after the update."""
        handles, dtypes = zip(*weights) if undo else ((), ())
        self._kept = list(zip(handles, measure.values_of(handles, dtypes)))
        self._weights, self._awaited = weights, {id(handle) for handle, _ in weights}

    def ran(self, op: str, inputs: Sequence[Any]) -> None:
        written = {id(inputs[at]) for at in self._writes_of(op)} & self._awaited
        if written:
            self._awaited -= written
            if not self._is_unchecked:
                self._is_unchecked, self.where = True, internals.LOCATOR.locate(sys._getframe(1))
            if not self._awaited:
                self.check()

    def _writes_of(self, op: str) -> list[int]:
        if op not in self._written_arguments:
            if internals.op_def(op) is not None:
                self._written_arguments[op] = [0] * functions.writes_variables(op)
            else:
                self._written_arguments[op] = [at for at, use in Function(op).variables.items() if use.is_written]
        return self._written_arguments[op]

    def check(self) -> None:
        if not self._is_unchecked:
            return
        self._is_unchecked = False
        while self._kept:
            measure.assign(*self._kept.pop())
        handles, dtypes = zip(*self._weights)
        _, self.weight_norm = measure.read([], measure.values_of(handles, dtypes))
        self._monitor.after_unrecorded_update(math.isfinite(self.weight_norm), lambda: self.where.site)
