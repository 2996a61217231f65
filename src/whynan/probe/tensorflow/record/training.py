"""A function that takes a training step, and the copy of it that runs in its place and reports on the step."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tensorflow as tf

from ...core.base.locations import Site
from ...core.trace.graph import LARGEST, Role
from ..base import devices, internals
from . import functions
from .functions import Function
from .graph_copies import Edit, GraphCopy, Path, edited, reached
from .measure import Meter

LOSS, SCALE, GRADIENTS, WEIGHTS, RATE = "loss", "scale", "gradients", "weights", "rate"
UNSCALED, FACTOR = "unscaled", "factor"
_RUNNING_STATISTICS = ("moving_mean", "moving_variance")
_OPTIMIZER_STATE = ("adam", "sgd", "rmsprop", "momentum", "velocity", "accumulator")


@dataclass(frozen=True)
class State:
    """A variable among a function's arguments."""

    at: int
    name: str
    role: Role
    dtype: Any
    is_written: bool


def is_training_step(function: Function) -> bool:
    """A function that was loaded, or traced before the probe came, has no notes. Its ops' names still tell."""
    if any(each.differentiations for each in function.everything()):
        return True
    has_gradients = any(
        name.startswith(("gradient_tape/", "gradients/")) for f in function.everything() for name in f.nodes
    )
    return has_gradients and any(variable.is_written for variable in function.variables.values())


class Training:
    def __init__(self, function: Function, inputs: Sequence[Any], remedies: Edit) -> None:
        self.function, self.remedies = function, remedies
        self.outputs = len(function.definition.signature.output_arg)
        graph = function.notes.graph if function.notes else None
        self.first_capture = len(inputs) - len(graph.external_captures if graph else ())
        self.states = _states(function, graph, inputs)
        self.written = [state for state in self.states if state.is_written]
        self.weights = [state for state in self.states if state.role is Role.WEIGHT and state.dtype.is_floating]
        self.updates_weights = any(state.is_written for state in self.weights)
        # A GAN's step reads the other half's weights too.
        self.trained = [state for state in self.weights if state.is_written or not self.updates_weights]
        others = (state for state in self.written if state not in self.trained)
        self.companions = [state for state in others if internals.holds_numbers(inputs[state.at])]
        self._reaches_loss = any(each.differentiations for each, path in reached(function) if path is not None)
        self.returned_loss = None if self._reaches_loss else _returned_loss(graph)
        self.statistics = [state for state in self.written if self._must_be_finite(state)]
        self._handle_devices = {state.at: inputs[state.at].device for state in self.states}
        self.fetches = any("IteratorGetNext" in n.op for each in function.everything() for n in each.nodes.values())
        self.twin, self.has_run = self.watched(remedies), False

    def _must_be_finite(self, state: State) -> bool:
        # Where one call takes several steps, Keras's running total is all that shows of their losses.
        return state.name.endswith(_RUNNING_STATISTICS) or (state.name == "loss/total" and not self._reaches_loss)

    def watched(self, *edits: Edit) -> GraphCopy:
        def edit(graph_copy: GraphCopy, function: Function, path: Path | None) -> None:
            if path is not None:
                self._instrument(graph_copy, function, path)
            for further in edits:
                further(graph_copy, function, path)

        return edited(self.function, edit).register()

    def _instrument(self, graph_copy: GraphCopy, function: Function, path: Path) -> None:
        meter = Meter(graph_copy)
        for label, reference, dtype in differentiated_in(function):
            device = function.nodes[reference.partition(":")[0]].device
            (meter.half_square if label == GRADIENTS else meter.total)(label, reference, dtype, device)
        for name, slot in filter(None, (each.product for each in function.differentiations)):
            node = function.nodes[name]
            for label, reference in ((FACTOR, node.input[slot]), (UNSCALED, node.input[1 - slot])):
                meter.total(label, reference, tf.as_dtype(node.attr["T"].type), node.device)
        for node in function.nodes.values():
            for reference, dtype in function.outputs_of(node) if functions.is_tapped(node.op) else ():
                graph_copy.expose((path, reference), reference, dtype)
        if not path:
            self._measure_state(graph_copy, meter)
        meter.finish()

    def _measure_state(self, graph_copy: GraphCopy, meter: Meter) -> None:
        definition = self.function.definition
        after_all = [f"^{name}" for name in definition.control_ret.values()]
        done = graph_copy.after(after_all)
        rates = [state for state in self.states if state.name.endswith("learning_rate") and state.dtype.is_floating]
        labelled: list[tuple[Hashable, State]] = [(WEIGHTS, state) for state in self.weights]
        labelled += [(state, state) for state in self.statistics] + [(RATE, state) for state in rates[:1]]
        for label, state in labelled:
            device = self._handle_devices[state.at]
            value = graph_copy.add(
                "ReadVariableOp", [self.function.arguments[state.at].name, done], device, dtype=state.dtype
            )
            (meter.half_square if label == WEIGHTS else meter.total)(label, value, state.dtype, device)

    @cached_property
    def update_site(self) -> Site | None:
        places = (
            function.place_of(node.name)
            for function in self.function.everything()
            for node in reversed(list(function.nodes.values()))
            if node.op.startswith(("ResourceApply", "ResourceSparseApply", "AssignSub", "ResourceScatter"))
        )
        return next((place.site for place in places if place and place.site), None)

    def devices_used(self, default: str) -> list[str]:
        asked = {node.device for function in self.function.everything() for node in function.nodes.values()}
        return sorted(
            {default, *(devices.name_of(each) for each in (*asked, *self._handle_devices.values()) if each)}
            - {"", "cpu"}
        )

    def narrowest_dtype(self) -> str:
        nodes = (node for function in self.function.everything() for node in function.nodes.values())
        used = {tf.as_dtype(node.attr["T"].type).name for node in nodes if "T" in node.attr and node.attr["T"].type}
        return next((dtype for dtype in ("bfloat16", *LARGEST) if dtype in used), "float32")


def differentiated_in(function: Function) -> list[tuple[str, str, Any]]:
    """The label, reference and dtype of each loss, loss scale and gradient."""
    return [
        (label, *found)
        for each in function.differentiations
        for label, names in (
            (LOSS, each.losses),
            (SCALE, [each.scale] if each.scale else []),
            (GRADIENTS, each.gradients),
        )
        for found in map(function.find, names)
        if found is not None
    ]


def components_of(variable: Any) -> list[Any]:
    """A mirrored variable has one for each replica, and a Keras 3 variable wraps TensorFlow's."""
    if not isinstance(variable, tf.Variable) and isinstance(getattr(variable, "value", None), tf.Variable):
        variable = variable.value
    return list(getattr(variable, "values", None) or [variable])


def name_of(variable: Any) -> str:
    return str(variable.name).rpartition(":")[0]


def _states(function: Function, graph: Any, inputs: Sequence[Any]) -> list[State]:
    known = {id(part.handle): part for each in (graph.variables if graph else ()) for part in components_of(each)}
    states = []
    for at, use in sorted(function.variables.items()):
        variable = known.get(id(inputs[at]))
        name = function.arguments[at].name if variable is None else name_of(variable)
        is_slot = variable is None or any(part in name.lower() for part in _OPTIMIZER_STATE)
        is_weight = use.is_weight or (variable is not None and variable.trainable)
        role = Role.WEIGHT if is_weight else Role.SLOT if is_slot else Role.BUFFER
        states.append(State(at, name, role, use.dtype, use.is_written))
    return states


def _returned_loss(graph: Any) -> int | None:
    """The result that is named "loss", or else the only floating-point scalar."""
    if graph is None:
        return None
    scalars = [at for at, each in enumerate(graph.outputs) if each.dtype.is_floating and each.shape.rank == 0]
    named = graph.structured_outputs.get("loss") if isinstance(graph.structured_outputs, dict) else None
    return next((at for at in scalars if graph.outputs[at] is named), scalars[0] if len(scalars) == 1 else None)
