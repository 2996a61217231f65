"""Check weights that are updated outside the step, as soon as the last of them is written."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ...core.base.locations import Site, Where
from ...oplist.monitor import Monitor
from ...oplist.stop.models import Model, Tensors
from ..base import internals
from ..record import functions, measure
from ..record.functions import Function
from ..stop import training_state

# An update goes on after every weight is written: it counts its step, and weight decay may have come first.
_OPS_BETWEEN_WRITES = 64


class Updates:
    def __init__(self, monitor: Monitor) -> None:
        self.weight_norm: float | None = None
        self.where = Where()
        self._monitor = monitor
        self._model, self._weights = Model(), Tensors()
        self._kept: list[tuple[Any, Any]] = []
        self._awaited: set[int] = set()
        self._is_unchecked = self._needs_second_look = False
        self._written_arguments: dict[str, list[int]] = {}
        # A model's first update shows what else an update writes.
        self._learned: weakref.WeakSet[Model] = weakref.WeakSet()
        self._ops_to_learn_from = 0
        self._last_site: Site | None = None

    @property
    def is_awaiting(self) -> bool:
        return bool(self._awaited)

    @property
    def wants_ops(self) -> bool:
        return bool(self._awaited or self._ops_to_learn_from)

    def expect(self, model: Model, handles: Sequence[Any], undo: bool = False, is_more: bool = False) -> None:
        """With `undo`, they get their present values back after the update. `is_more` adds to those expected."""
        if not is_more:
            self._kept, self._weights, self._awaited = [], Tensors(), set()
        self._model, self._ops_to_learn_from = model, 0
        self._kept += zip(handles, training_state.values_now(handles)) if undo else ()
        self._weights.add(handles)
        self._awaited.update(map(id, handles))

    def ran(self, op: str, inputs: Sequence[Any]) -> None:
        handles = self.written_by(op, inputs)
        if not self._awaited:
            self._ops_to_learn_from -= 1
            if handles and internals.LOCATOR.locate(sys._getframe(1)).site == self._last_site:
                self._ops_to_learn_from = _OPS_BETWEEN_WRITES
                self._learn(handles)
            return
        if handles and self._model not in self._learned:
            self._learn(handles)
        written = set(map(id, handles)) & self._awaited
        if written:
            self._awaited -= written
            if not self._is_unchecked:
                self._is_unchecked, self.where = True, internals.LOCATOR.locate(sys._getframe(1))
            if not self._awaited:
                if self._model not in self._learned:
                    self._last_site = internals.LOCATOR.locate(sys._getframe(1)).site
                self.check()

    def _learn(self, handles: Sequence[Any]) -> None:
        model = self._model
        model.companions.add(
            [each for each in handles if id(each) not in model.weights and internals.holds_numbers(each)]
        )

    def written_by(self, op: str, inputs: Sequence[Any]) -> list[Any]:
        if op not in self._written_arguments:
            definition = internals.op_def(op)
            if definition is None:
                self._written_arguments[op] = [at for at, use in Function(op).variables.items() if use.is_written]
            else:
                arguments = enumerate(definition.input_arg) if functions.writes_variables(op) else ()
                self._written_arguments[op] = [at for at, each in arguments if each.type == tf.resource]
        return [inputs[at] for at in self._written_arguments[op]]

    def check(self) -> None:
        """May raise the stop."""
        if self._needs_second_look:
            self._needs_second_look = False
            if not training_state.is_finite(self._model):
                self._monitor.after_update(False)
        if not self._is_unchecked:
            return
        self._is_unchecked = False
        if self._model not in self._learned:
            self._learned.add(self._model)
            self._ops_to_learn_from = _OPS_BETWEEN_WRITES
        while self._kept:
            measure.assign(*self._kept.pop())
        _, self.weight_norm = measure.read([], [value for _, value in training_state.read(self._weights)])
        is_sound, has_moved = math.isfinite(self.weight_norm), self._model.has_moved(self.weight_norm)
        self._monitor.after_unrecorded_update(is_sound, lambda: self.where.site, has_moved)
        # Weight decay writes every weight once before the gradients are applied.
        self._needs_second_look = (
            is_sound and (self._monitor.triage.pending or self._monitor.session.finding) is not None
        )
