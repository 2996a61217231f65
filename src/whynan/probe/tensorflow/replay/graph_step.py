"""One call of a training function, to walk op by op or to run again as a whole."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from ...core.base.errors import NotRun
from ...core.trace.graph import Input, Role
from ...oplist.base import arrays
from ...oplist.base.nodes import Cell, Ending
from ...oplist.diagnose import retrain
from ...oplist.replay.walk import Replay, Step
from ..base import devices, internals, kernels
from ..record import functions, measure
from ..record.functions import Function
from ..record.graph_copies import GraphCopy, Path, edited, reached
from ..record.training import GRADIENTS, LOSS, State, Training, differentiated_in
from . import compiler
from .walker import Caller, Item, Missing, Shadow, Walker, cells_in


@dataclass
class Call:
    training: Training
    inputs: Sequence[Any]
    attrs: Sequence[Any]
    device: str
    # The variables that it writes, as they were before, by position.
    before: dict[int, Any]
    # What it fetched or drew, by (path, reference).
    taps: dict[Any, Any]
    results: Sequence[Any] = ()

    def values_now(self, states: Sequence[State]) -> dict[int, Any]:
        values = measure.values_of([self.inputs[s.at] for s in states], tuple(state.dtype for state in states))
        return {state.at: value for state, value in zip(states, values)}

    def feed_taps(self, graph_copy: GraphCopy, function: Function, path: Path | None) -> None:
        """An edit that makes a function use this call's batch and random numbers again."""
        for node in graph_copy.definition.node_def:
            outputs = function.outputs_of(node) if functions.is_tapped(node.op) else []
            if outputs and (path, outputs[0][0]) in self.taps:
                graph_copy.replace(node, {name: graph_copy.take((path, name), dtype) for name, dtype in outputs})
            elif outputs and "Iterator" in node.op:
                raise NotRun(functions.lost_batch(path))

    def undo(self) -> None:
        for at, value in self.before.items():
            measure.assign(self.inputs[at], value)


class GraphStep(Step):
    uncompiled = compiler.UNCOMPILED

    def __init__(self, call: Call, by_gradients: bool, is_first: bool, first_values: retrain.FirstState) -> None:
        """`first_values` holds variables as they were at the start of the run, by the number of their handles."""
        self._call, self._training, self._by_gradients = call, call.training, by_gradients
        self._is_first, self._first_values = is_first, first_values
        self._values = {**call.values_now([s for s in call.training.states if not s.is_written]), **call.before}
        self._last_state: dict[int, Cell] = {}
        self._copies: dict[Any, GraphCopy] = {}
        function = call.training.function
        self.optimisations = compiler.optimisations_of(function, call.attrs)
        self.is_approximate = any(
            functions.DRAWS.match(node.op)
            for each, path in reached(function)
            if path is None
            for node in each.nodes.values()
        )

    def walk(self, replay: Replay) -> Ending:
        training, walker = self._training, Walker(replay, self._call.taps)
        shadows = {state.at: Shadow(self._given_state(replay, state)) for state in training.states}
        arguments = [shadows.get(at) or self._given_input(replay, at) for at in range(len(self._call.inputs))]
        results = walker.call(training.function, arguments, Caller(self._call.device))
        losses = walker.losses or ([] if training.returned_loss is None else [results[training.returned_loss]])
        return self._ending(losses, walker.gradients, {at: shadow.cell for at, shadow in shadows.items()})

    def _given_state(self, replay: Replay, state: State) -> Cell:
        value = self._values[state.at]
        data = kernels.to_data(value)
        given = Input(state.role, state.name, bad_from_start=self._is_first and not arrays.is_finite(data))
        return replay.given(data, given, devices.name_of(value.device))

    def _given_input(self, replay: Replay, at: int) -> Item:
        tensor, name = self._call.inputs[at], self._training.function.arguments[at].name
        if tensor.dtype == tf.resource:
            return Missing(f"{name} is a resource whose state was not recorded")
        is_batch = at < self._training.first_capture and (tensor.shape.rank or tensor.dtype == tf.variant)
        return replay.given(kernels.to_data(tensor), Input(Role.BATCH if is_batch else Role.CONSTANT, name))

    def _ending(self, losses: Sequence[Item], gradients: Sequence[Item], state: Mapping[int, Item]) -> Ending:
        weights = [state[each.at] for each in self._training.weights if each.is_written]
        by_gradients = self._by_gradients or not all(isinstance(item, Cell) for item in weights)
        checked = {
            "gradients": cells_in(gradients) if by_gradients else [],
            "weights": [item for item in weights if isinstance(item, Cell)] if gradients else cells_in(weights),
            "running statistics": cells_in([state[each.at] for each in self._training.statistics]),
        }
        return Ending(cells_in(losses), checked, [item for item in gradients if isinstance(item, Cell)])

    def run_compiled(self, without: str | None = None, peek: Sequence[Hashable] = ()) -> Ending:
        return self._run_whole(self._values, without, frozenset(peek))

    def _run_whole(self, values: Mapping[int, Any], without: str | None, peek: frozenset[Hashable]) -> Ending:
        call, training, variables = self._call, self._training, {}
        graph_copy = self._copy(without == compiler.XLA, peek)
        for at, value in values.items():
            with tf.device(self._values[at].device):
                variables[at] = internals.variable_holding(value)
        inputs = [variables[at].handle if at in variables else tensor for at, tensor in enumerate(call.inputs)]
        inputs += [call.taps[label] for label, _ in graph_copy.taken]
        with tf.device(devices.spec_of(call.device)):
            results = kernels.run_or_not(
                graph_copy.name, graph_copy.outputs, inputs, compiler.attrs_without(without, call.attrs)
            )
        found: dict[Hashable, list[Cell]] = {}
        for (label, _), tensor in zip(graph_copy.exposed, results[training.outputs :]):
            found.setdefault(label, []).append(Cell(kernels.to_data(tensor)))
        returned = [] if training.returned_loss is None else [Cell(kernels.to_data(results[training.returned_loss]))]
        self._last_state = {state.at: Cell(kernels.to_data(variables[state.at])) for state in training.written}
        ending = self._ending(found.get(LOSS, returned), found.get(GRADIENTS, []), self._last_state)
        ending.peeked = {key: all(arrays.is_finite(cell.data) for cell in found[key]) for key in peek if key in found}
        return ending

    def _copy(self, without_xla: bool, peek: frozenset[Hashable]) -> GraphCopy:
        def edit(graph_copy: GraphCopy, function: Function, path: Path | None) -> None:
            for label, reference, dtype in differentiated_in(function) if path is not None else ():
                graph_copy.expose(label, reference, dtype)
            for node in function.nodes.values() if path is not None and peek else ():
                if function.key_of(node.name) in peek:
                    graph_copy.expose(function.key_of(node.name), *function.outputs_of(node)[0])
            self._call.feed_taps(graph_copy, function, path)
            silence(graph_copy)
            self._training.remedies(graph_copy, function, path)
            if without_xla:
                compiler.without_xla(graph_copy, function, path)

        if (without_xla, peek) not in self._copies:
            self._copies[without_xla, peek] = edited(self._training.function, edit).register()
        return self._copies[without_xla, peek]

    def train_afresh(self, divisor: float, updates: int) -> list[float]:
        training, inputs = self._training, self._call.inputs
        first = {state.at: self._first_values.get(internals.number_of(inputs[state.at])) for state in training.written}
        if not training.updates_weights or any(value is None for value in first.values()):
            raise NotRun("the first weights were not kept, or the update is not part of the function")

        def advance(state: retrain.State) -> tuple[Ending, retrain.State]:
            ending = self._run_whole({**self._values, **state}, None, frozenset())
            return ending, {at: cell.data for at, cell in self._last_state.items()}

        weights = {state.at for state in training.weights}
        return retrain.train(advance, first, weights, divisor, updates, self.deadline)


def silence(graph_copy: GraphCopy) -> None:
    """A replay prints nothing, writes no summary, runs no Python, and is not stopped by the script's own checks."""
    for node in graph_copy.definition.node_def:
        definition = internals.op_def(node.op)
        if node.op == "CheckNumerics":
            node.op = "Identity"
            del node.attr["message"]
        elif functions.PYTHON.match(node.op) and node.attr["Tout"].list.type:
            raise NotRun("it calls Python inside a branch or a loop")
        elif functions.PYTHON.match(node.op) or (
            definition.is_stateful and not definition.output_arg and not functions.writes_variables(node.op)
        ):
            graph_copy.replace(node, {})
