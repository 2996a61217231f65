"""Record the eager ops under a gradient tape. Results are named, not held, so no activation lives longer."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ...core.base.errors import NotRun
from ...core.base.locations import Where, site_of
from ...core.trace.graph import Input, Role
from ...oplist.base import arrays
from ...oplist.base.nodes import Cell, Ending, Place
from ...oplist.replay.walk import Replay, Step
from ...oplist.stop.models import Model
from ..base import devices, internals, kernels
from ..base.internals import number_of
from ..record import functions, measure, notes, training
from ..record.functions import Function
from .walker import PASSES_ON, Caller, Item, Missing, Shadow, Walker, cells_in

_MOST_OPS = 200_000
_MOST_FRAMES_TO_A_SCALER = 12


class Entry(NamedTuple):
    op: str
    attrs: Sequence[Any]
    inputs: list[int]
    outputs: list[int]
    device: str
    where: Where
    scope: str
    is_backward: bool
    # The position of the forward entry whose derivative this is.
    forward: int | None


@dataclass
class Recording:
    entries: list[Entry] = field(default_factory=list)
    # By the number of a tensor: the position of the entry that made it, or the tensor itself if none did.
    makers: dict[int, int] = field(default_factory=dict)
    held: dict[int, Any] = field(default_factory=dict)
    # The roles of the results of ops that are not replayed.
    roles: dict[int, Role] = field(default_factory=dict)
    # For each scaled loss, the loss and the scale.
    scalings: dict[int, Sequence[Any]] = field(default_factory=dict)
    # The operands of each product of scalars.
    products: dict[int, Sequence[Any]] = field(default_factory=dict)
    # The variables that the forward pass wrote, such as running statistics.
    buffers: list[Any] = field(default_factory=list)
    # The one that a gradient has been taken for.
    model: Model | None = None
    is_backward: bool = False
    forward: int | None = None
    search_from: int = 0

    def add(self, op: str, inputs: Sequence[Any], attrs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if not outputs or len(self.entries) >= _MOST_OPS:
            return
        role = _role_of_results(op)
        if role is not None:
            self.roles.update((number_of(tensor), role) for tensor in outputs)
            return
        numbers = [number_of(tensor) for tensor in inputs]
        for number, tensor in zip(numbers, inputs):
            if number not in self.makers:
                self.held[number] = tensor
        results = [number_of(tensor) for tensor in outputs]
        self.makers.update(dict.fromkeys(results, len(self.entries)))
        if op == "Mul" and _is_scaling_a_loss():
            self.scalings[results[0]] = inputs
        elif op == "Mul" and not self.is_backward and outputs[0].shape.rank == 0:
            self.products[results[0]] = inputs
        where, scope = internals.LOCATOR.locate(sys._getframe(1)), internals.current_scope()
        self.entries.append(
            Entry(op, attrs or (), numbers, results, outputs[0].device, where, scope, self.is_backward, self.forward)
        )

    def factors_of(self, loss: Any) -> tuple[float, float] | None:
        """If it is the product of a result and of a number that was given."""
        operands = self.products.get(number_of(loss), ())
        for result, factor in (operands, operands[::-1]) if operands else ():
            at = self.makers.get(number_of(factor))
            if at is None or (self.entries[at].op == "Cast" and self.entries[at].inputs[0] not in self.makers):
                return float(result), float(factor)
        return None

    def maker_of(self, op: str, inputs: Sequence[Any] | None, outputs: Sequence[Any] | None) -> int | None:
        """A gradient function is given only the tensors that it needs of its forward op."""
        made = next((number_of(each) for each in outputs or () if isinstance(each, tf.Tensor)), None)
        if made is not None:
            return self.makers.get(made)
        known = [(slot, number_of(each)) for slot, each in enumerate(inputs or ()) if isinstance(each, tf.Tensor)]
        # Derivatives come in reverse order, so the search starts where the last one was found.
        for at in range(self.search_from, -1, -1) if known else ():
            entry = self.entries[at]
            if entry.op == op and all(entry.inputs[slot : slot + 1] == [number] for slot, number in known):
                self.search_from = at
                return at
        return None


_ROLES: dict[str, Role | None] = {}


def _role_of_results(op: str) -> Role | None:
    """None for an op that can be run again."""
    if op not in _ROLES:
        definition = internals.op_def(op)
        if definition is None:  # a function
            return None
        if op.startswith("ResourceGather") or op == "ReadVariableOp":
            _ROLES[op] = Role.WEIGHT if op != "ReadVariableOp" else Role.BUFFER
        elif functions.PYTHON.match(op):
            _ROLES[op] = Role.UNTRACED
        elif definition.is_stateful and op not in PASSES_ON and not op.startswith("CudnnRNN"):
            _ROLES[op] = Role.BATCH if functions.FETCHES.match(op) else Role.CONSTANT
        else:
            _ROLES[op] = None
    return _ROLES[op]


def _is_scaling_a_loss() -> bool:
    frame: Any = sys._getframe(2)
    for _ in range(_MOST_FRAMES_TO_A_SCALER):
        if frame is None or frame.f_code.co_name in notes.LOSS_SCALERS:
            return frame is not None
        frame = frame.f_back
    return False


class EagerStep(Step):
    def __init__(
        self,
        recording: Recording,
        losses: Sequence[Any],
        gradients: Sequence[Any],
        weights: Sequence[Any],
        is_first: bool,
    ) -> None:
        self._recording, self._is_first = recording, is_first
        self._losses, self._gradients = list(losses), list(gradients)
        self._needed = self._ancestors([number_of(tensor) for tensor in (*losses, *gradients)])
        self._library: dict[str, Function] = {}
        # Read now: an update may come before the experiments.
        self._weights = list(
            zip(weights, measure.values_of([w.handle for w in weights], tuple(w.dtype for w in weights)))
        )
        self._variables = self._read_variables_of_functions()
        self._givens: dict[int, tuple[Any, Input]] = {}
        self._batch_size: int | None = None

    def _ancestors(self, unvisited: list[int]) -> list[int]:
        recording, found = self._recording, set()
        while unvisited:
            at = recording.makers.get(unvisited.pop())
            if at is not None and at not in found:
                found.add(at)
                unvisited += recording.entries[at].inputs
        return sorted(found)

    def _read_variables_of_functions(self) -> dict[int, Any]:
        values = {}
        for entry in (self._recording.entries[at] for at in self._needed):
            if internals.op_def(entry.op) is None:
                function = self._library[entry.op] = self._library.get(entry.op) or Function(entry.op, self._library)
                for at, use in function.variables.items():
                    if entry.inputs[at] in self._recording.held:
                        (values[entry.inputs[at]],) = measure.values_of(
                            [self._recording.held[entry.inputs[at]]], (use.dtype,)
                        )
                self.is_approximate |= any(
                    functions.DRAWS.match(n.op) for f in function.everything() for n in f.nodes.values()
                )
        return values

    def walk(self, replay: Replay) -> Ending:
        entries = self._recording.entries
        if len(entries) >= _MOST_OPS:
            raise NotRun(f"the tape has more than {_MOST_OPS:,} ops")
        goals = [number_of(tensor) for tensor in (*self._losses, *self._gradients)]
        if not all(number in self._recording.makers for number in goals[: len(self._losses)]):
            raise NotRun("the ops that led to it were not recorded")
        last_use = {number: at for at in self._needed for number in entries[at].inputs}
        last_use.update(dict.fromkeys(goals, len(entries)))
        values: dict[int, Item] = {}
        for at in self._needed:
            entry = entries[at]
            for number in entry.inputs:
                if number not in values:
                    values[number] = self._given(replay, number)
            values.update(zip(entry.outputs, self._run(replay, at, [values[number] for number in entry.inputs])))
            for number in {each for each in (*entry.inputs, *entry.outputs) if last_use.get(each, 0) <= at}:
                values.pop(number, None)
        gradients = cells_in([values[number] for number in goals[len(self._losses) :] if number in values])
        return Ending(
            cells_in([values[number] for number in goals[: len(self._losses)]]), {"gradients": gradients}, gradients
        )

    def _run(self, replay: Replay, at: int, inputs: list[Item]) -> Sequence[Item]:
        entry = self._recording.entries[at]
        if entry.op in PASSES_ON:
            return inputs
        named = entry if entry.forward is None else self._recording.entries[entry.forward]
        sites = site_of(named.where.user), site_of(named.where.inner)
        place = Place(
            "backward" if entry.is_backward else "forward", *sites, notes.module_in(named.scope), None, entry.forward
        )
        device = devices.name_of(entry.device)
        if entry.op in self._library:
            return Walker(replay, {}).call(self._library[entry.op], inputs, Caller(device, place, None))
        if not all(isinstance(item, Cell) for item in inputs):
            return [Missing(f"{entry.op} reads state that was not recorded")] * len(entry.outputs)
        node = kernels.node_for(at, entry.op, kernels.settings_of_call(entry.op, entry.attrs), place, device)
        return replay.apply(node, cells_in(inputs))

    def _given(self, replay: Replay, number: int) -> Item:
        tensor = self._variables.get(number, self._recording.held[number])
        if tensor.dtype == tf.resource:
            return Missing("it uses a resource whose state was not recorded")
        if number not in self._givens:
            data = kernels.to_data(tensor)
            self._givens[number] = data, self._identify(number, data)
        cell = replay.given(*self._givens[number], devices.name_of(tensor.device))
        return Shadow(cell) if number in self._variables else cell

    def _identify(self, number: int, data: Any) -> Input:
        """Most reads of a variable reach no callback, so a weight is known by its value, and the batch by its size."""
        role = Role.BUFFER if number in self._variables else self._recording.roles.get(number)
        from_start = self._is_first and not arrays.is_finite(data)
        shape = getattr(data, "shape", ())
        for variable, value in self._weights if arrays.is_float(data) and role in (None, Role.BUFFER) else ():
            if tuple(value.shape) == shape and np.asarray(value.numpy()).tobytes() == data.tobytes():
                return Input(Role.WEIGHT, training.name_of(variable), bad_from_start=from_start)
        if role is None and shape and self._batch_size is None and (len(shape) > 1 or arrays.is_float(data)):
            self._batch_size = shape[0]
        if role is None:
            role = (
                Role.BATCH
                if shape and shape[0] == self._batch_size and not self._only_shapes(number)
                else Role.CONSTANT
            )
        return Input(
            role, f"{len(self._givens)} of shape {list(shape)}", bad_from_start=from_start and role is not Role.BATCH
        )

    def _only_shapes(self, number: int) -> bool:
        """A list of axes or sizes can be as long as a small batch by chance."""
        tensor = self._recording.held[number]
        return bool(tensor.dtype == tf.int32 and tensor.shape.rank == 1 and tensor.shape[0] <= 5)
