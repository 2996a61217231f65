"""Redo a training function's call with a remedy, or take it back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Callable

import tensorflow as tf

from ...core.base.errors import NotRun
from ...core.heal import remedy as actions
from ...core.heal.policy import MOST_RETRIES, HealedStep
from ...core.heal.remedy import Remedy
from ...core.replay.changes import Change
from ...core.replay.protocols import RecordedStep
from ...oplist.diagnose.recorded_step import OpListRecordedStep
from ...oplist.diagnose.samples import order_for
from ...oplist.monitor import StepReading
from ..base import devices, kernels
from ..record.functions import Function
from ..record.graph_copies import GraphCopy, Path
from ..replay import compiler
from ..replay.graph_step import Call, silence


class ActiveRemedies:
    """The remedies in force. They change the copies that run in the place of training functions."""

    def __init__(self) -> None:
        self._pins: list[Remedy] = []
        self._switched_off: list[str] = []

    def add(self, remedy: Remedy) -> None:
        if remedy.action == actions.CPU:
            self._pins.append(remedy)
        elif remedy.action == actions.UNCOMPILED and remedy.name in compiler.OPTIMISATIONS:
            self._switched_off.append(str(remedy.name))
        elif remedy.action == actions.KERNEL and remedy.name == "tf32_off":
            tf.config.experimental.enable_tensor_float_32_execution(False)

    def attrs(self, attrs: Sequence[Any]) -> Sequence[Any]:
        for optimisation in self._switched_off:
            attrs = compiler.attrs_without(optimisation, attrs)
        return attrs

    def edit(self, graph_copy: GraphCopy, function: Function, path: Path | None) -> None:
        if self._pins or compiler.XLA in self._switched_off:  # XLA puts a whole function on one device
            compiler.without_xla(graph_copy, function, path)
        for pin in self._pins:
            for node in (node for node in graph_copy.definition.node_def if node.op == pin.op):
                place = function.place_of(node.name)
                if pin.shapes is None or place is None or place.module == pin.modules:
                    node.device = devices.spec_of("cpu")


class GraphLiveStep:
    is_shared = False

    def __init__(
        self, call: Call, standing: ActiveRemedies, read: Callable[[GraphCopy, Sequence[Any]], StepReading]
    ) -> None:
        self.changes_function = False
        self._call, self._remedies, self._read = call, standing, read
        self._healed_step: HealedStep | None = None

    def tailor(self, remedy: Remedy, recorded: RecordedStep) -> Remedy | None:
        is_eager = remedy.action == actions.UNCOMPILED and remedy.name is None
        return None if remedy.action == actions.WIDEN or is_eager else remedy

    def prepare(self, remedy: Remedy, recorded: RecordedStep, batch: Change | None) -> None:
        call = self._call
        self._remedies.add(remedy)
        self.changes_function = remedy.action in actions.LASTING
        if remedy.action == actions.SKIP:
            call.undo()
            return
        again = call.training.watched(self._remedies.edit, call.feed_taps, lambda graph_copy, *_: silence(graph_copy))
        inputs = [*call.inputs, *(call.taps[label] for label, _ in again.taken)]
        if remedy.action == actions.WITHOUT_SAMPLES:
            order, captures = order_for(batch, recorded), range(call.training.first_capture, len(call.inputs))
            inputs = [each if at in captures else _reordered(each, order) for at, each in enumerate(inputs)]
        for _ in range(MOST_RETRIES):
            call.undo()
            results = kernels.run_or_not(again.name, again.outputs, inputs, self._remedies.attrs(call.attrs))
            seen = self._read(again, results)
            is_sound = seen.weights_are_sound or (
                seen.weights_are_sound is None and math.isfinite(seen.gradient_norm or 0)
            )
            if is_sound and math.isfinite(seen.loss or 0) and not seen.bad_buffer:
                call.results, self._healed_step = results, HealedStep(seen.loss, seen.gradient_norm)
                return
        raise NotRun("the redone step was bad too")

    def commit(self) -> HealedStep | None:
        return self._healed_step


def _reordered(tensor: Any, order: Any) -> Any:
    is_batch = tensor.dtype not in (tf.resource, tf.variant) and tuple(tensor.shape[:1]) == order.shape
    return tf.gather(tensor, order) if is_batch else tensor


class EagerLiveStep:
    """An eager tensor cannot be overwritten, so the script keeps its loss and gets new gradients."""

    is_shared = False

    def __init__(self, gradients: Sequence[Any]) -> None:
        self.gradients = list(gradients)
        self.is_skipped = False
        self._healed_step: HealedStep | None = None

    def tailor(self, remedy: Remedy, recorded: RecordedStep) -> Remedy | None:
        return remedy if remedy.action in (actions.RETRY, actions.SKIP, actions.WITHOUT_SAMPLES) else None

    def prepare(self, remedy: Remedy, recorded: RecordedStep, batch: Change | None) -> None:
        assert isinstance(recorded, OpListRecordedStep)
        if remedy.action == actions.SKIP:
            self.gradients, self.is_skipped = [tf.zeros_like(each) for each in self.gradients], True
            return
        ending, self._healed_step = recorded.redo(batch)
        if len(ending.gradients) != len(self.gradients):
            raise NotRun("not every gradient was recorded")
        self.gradients = [tf.constant(cell.data) for cell in ending.gradients]

    def commit(self) -> HealedStep | None:
        return self._healed_step
