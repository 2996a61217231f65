"""Walk a function op by op, on copies of its variables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Union

import numpy as np
import tensorflow as tf

from ...core.base.errors import NotRun
from ...core.trace.graph import Input, Role
from ...oplist.base.nodes import Cell, Node, Place
from ...oplist.replay.walk import Replay
from ..base import devices, internals, kernels
from ..record import functions
from ..record.functions import Function
from ..record.graph_copies import GraphCopy, Path, path_into

PASSES_ON = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "EnsureShape", "CheckNumerics")
_STATEFUL_BUT_REPEATABLE = ("CudnnRNN", "Empty")
_IN_PLACE = {"AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}


@dataclass(eq=False)
class Shadow:
    """Stands for a variable's handle."""

    cell: Cell | Missing


@dataclass(frozen=True)
class Missing:
    """Stands for a value that a replay cannot have. Whatever is computed from it is missing too."""

    reason: str


Item = Union[Cell, Shadow, Missing]


@dataclass(frozen=True)
class Caller:
    device: str
    place: Place = field(default_factory=Place)
    path: Path | None = ()
    is_compiled: bool = False


class Walker:
    def __init__(self, replay: Replay, taps: Mapping[Any, Any]) -> None:
        """`taps` holds what the live run fetched or drew, by (path, reference)."""
        self.losses: list[Item] = []
        self.gradients: list[Item] = []
        self._replay, self._taps = replay, taps

    def call(self, function: Function, arguments: Sequence[Item], caller: Caller) -> list[Item]:
        if function.is_compiled:
            caller = replace(caller, is_compiled=True)
        if caller.place.replica is None and any(name.startswith("replica_1/") for name in function.nodes):
            caller = replace(caller, place=replace(caller.place, replica=0))
        values: dict[str, Item] = {each.name: item for each, item in zip(function.arguments, arguments)}
        results = [function.definition.ret[each.name] for each in function.definition.signature.output_arg]
        losses, gradients = (
            [
                found[0]
                for each in function.differentiations
                for found in map(function.find, getattr(each, part))
                if found
            ]
            for part in ("losses", "gradients")
        )
        sources = _sources(function)
        readers = Counter((*results, *losses, *gradients, *(source for each in sources.values() for source in each)))
        for node in _in_order(function, sources):
            inputs = [values[source] for source in sources[node.name]]
            references = [reference for reference, _ in function.outputs_of(node)]
            outputs = self._run(function, node, inputs, references, caller)
            values.update(zip(references, [outputs] * len(references) if isinstance(outputs, Missing) else outputs))
            readers.subtract(sources[node.name])
            for unread in {each for each in (*sources[node.name], *references) if not readers[each]}:
                values.pop(unread, None)
        self.losses += [values[reference] for reference in losses]
        self.gradients += [values[reference] for reference in gradients]
        return [values[reference] for reference in results]

    def _run(
        self, function: Function, node: Any, inputs: list[Item], references: list[str], caller: Caller
    ) -> Sequence[Item] | Missing:
        op, device = node.op, (node.device and devices.name_of(node.device)) or caller.device
        if op in PASSES_ON:
            return inputs
        if op == "Const":
            value = tf.make_ndarray(node.attr["value"].tensor)
            data = tf.constant(value) if value.dtype == object else np.asarray(value)
            return [self._replay.given(data, Input(Role.CONSTANT))]
        place = _place_within(function.place_of(node.name), caller.place)
        if callees := function.callees(node):
            inner = Caller(device, place, path_into(caller.path, node, callees[0]), caller.is_compiled)
            return self._control(op, callees, inputs, inner)
        if references and (caller.path, references[0]) in self._taps:
            role = Role.CONSTANT if functions.DRAWS.match(op) else Role.BATCH
            role = Role.UNTRACED if functions.PYTHON.match(op) else role
            return [self._tapped(caller.path, reference, role, place) for reference in references]
        if functions.FETCHES.match(op) and "Iterator" in op:
            raise NotRun(functions.lost_batch(caller.path))
        if any(isinstance(item, Shadow) for item in inputs) and not _is_collective(op):
            return self._on_variables(function, node, inputs, place, device)
        missing = next((item for item in inputs if isinstance(item, Missing)), None)
        if missing is not None or not references:
            return missing or []
        return self._compute(function, node, [item for item in inputs if isinstance(item, Cell)], place, device, caller)

    def _tapped(self, path: Path | None, reference: str, role: Role, place: Place) -> Cell:
        return self._replay.given(kernels.to_data(self._taps[path, reference]), Input(role, reference, place.site))

    def _compute(
        self, function: Function, node: Any, inputs: list[Cell], place: Place, device: str, caller: Caller
    ) -> list[Cell] | Missing:
        op, key = node.op, function.key_of(node.name)
        if _is_collective(op):
            if len(inputs) < 2:
                return Missing(f"{op} needs other processes")
            settings = {"N": len(inputs), "T": tf.as_dtype(node.attr["T"].type).name}
            return self._replay.apply(
                kernels.node_for(key, "AddN", settings, replace(place, replica=None), device), inputs
            )
        is_repeatable = functions.DRAWS.match(op) or op.startswith(_STATEFUL_BUT_REPEATABLE)
        if functions.PYTHON.match(op) or (internals.op_def(op).is_stateful and not is_repeatable):
            return Missing(f"{op} has state that was not recorded")
        runnable = kernels.node_for(key, op, kernels.settings_of_node(node), place, device)
        if op == "OptionalGetValue" and inputs[0].given is not None:  # a replica's share of the batch
            shares = enumerate(runnable.compute([inputs[0].data], device, {}))
            return [self._replay.given(data, Input(Role.BATCH, f"{node.name}:{at} on {device}")) for at, data in shares]
        if runnable.is_random and caller.is_compiled:
            runnable.compute = partial(_draw_compiled, node, function.outputs_of(node))
        return self._replay.apply(runnable, inputs)

    def _control(self, op: str, callees: list[Function], inputs: list[Item], inner: Caller) -> list[Item] | Missing:
        if op in functions.CALLS:
            return self.call(callees[0], inputs, inner)
        if op in functions.BRANCHES:
            selector = inputs[0]
            if not isinstance(selector, Cell):
                return _lose(inputs, selector)
            chosen = int(selector.data.all()) if op.endswith("If") else int(selector.data)
            return self.call(callees[chosen if 0 <= chosen < len(callees) else -1], inputs[1:], inner)
        while isinstance(goes_on := self.call(callees[0], inputs, inner)[0], Cell):
            if not goes_on.data.all():
                return inputs
            inputs = self.call(callees[1], inputs, inner)
        return _lose(inputs, goes_on)

    def _on_variables(
        self, function: Function, node: Any, inputs: list[Item], place: Place, device: str
    ) -> Sequence[Item] | Missing:
        op, key = node.op, function.key_of(node.name)
        shadows = [item for item in inputs if isinstance(item, Shadow)]
        values = [item.cell if isinstance(item, Shadow) else item for item in inputs]
        if op == "ReadVariableOp":
            return values
        if op == "AssignVariableOp":
            shadows[0].cell = values[1]
            return []
        cells = [value for value in values if isinstance(value, Cell)]
        is_write = functions.writes_variables(op)
        if len(cells) < len(values):
            return _lose(inputs if is_write else [], next(value for value in values if isinstance(value, Missing)))
        if op in _IN_PLACE:
            settings = {"T": tf.as_dtype(node.attr["dtype"].type).name}
            runnable = kernels.node_for(key, _IN_PLACE[op], settings, place, device)
        else:
            is_variable = [isinstance(item, Shadow) for item in inputs]
            compute = partial(_with_variables, op, kernels.settings_of_node(node), is_variable)
            runnable = Node(key, op, kernels.kind_of(op), compute, place, device)
        outputs = self._replay.apply(runnable, cells)
        for shadow, cell in zip(shadows if is_write else (), outputs[len(outputs) - len(shadows) :]):
            shadow.cell = cell
        return outputs


def _lose(inputs: Sequence[Item], cause: Item) -> Missing:
    """Whatever variables a node was given may have been written."""
    assert isinstance(cause, Missing)
    for item in inputs:
        if isinstance(item, Shadow):
            item.cell = cause
    return cause


def _with_variables(
    op: str, settings: dict[str, Any], is_variable: list[bool], inputs: list[Any], device: str, swaps: Mapping[str, str]
) -> list[Any]:
    """The op's results, then the new values of the variables if it writes them."""
    with tf.device(devices.spec_of(device)):
        held = {at: internals.variable_holding(inputs[at]) for at, wanted in enumerate(is_variable) if wanted}
        tensors = [held[at].handle if at in held else kernels.to_tensor(data) for at, data in enumerate(inputs)]
        results = kernels.run(op, kernels.swapped(op, settings, swaps), tensors)
        return [
            kernels.to_data(each) for each in (*results, *(held.values() if functions.writes_variables(op) else ()))
        ]


def _draw_compiled(node: Any, outputs: list[tuple[str, Any]], inputs: list[Any], device: str, _: Any) -> list[Any]:
    """XLA draws other numbers from the same seed than the op's own kernel does."""
    graph_copy, tensors = GraphCopy(), list(map(kernels.to_tensor, inputs))
    graph_copy.definition.attr[internals.MUST_COMPILE].b = True
    arguments = [graph_copy.take(at, tensor.dtype) for at, tensor in enumerate(tensors)]
    graph_copy.definition.node_def.add(name=node.name, op=node.op, input=arguments, attr=node.attr)
    for reference, dtype in outputs:
        graph_copy.expose(reference, reference, dtype)
    with tf.device(devices.spec_of(device)):
        return [kernels.to_data(each) for each in kernels.run_or_not(graph_copy.register().name, len(outputs), tensors)]


def _place_within(own: Place | None, outer: Place) -> Place:
    if own is None:
        return replace(outer, forward=None)
    phase = outer.phase if own.phase == "forward" else own.phase
    replica = None if phase == "update" else outer.replica if own.replica is None else own.replica
    if own.inner_site is None and outer.inner_site is not None:
        own = replace(own, site=outer.site, inner_site=outer.inner_site)
    return replace(own, phase=phase, replica=replica, module=own.module or outer.module)


def _is_collective(op: str) -> bool:
    return op in ("CollectiveReduce", "CollectiveReduceV2", "NcclAllReduce")


def _sources(function: Function) -> dict[str, list[str]]:
    """What each node reads. A collective would wait for its peers, so it reads their inputs and adds them up."""
    sources = {name: [each for each in node.input if each[0] != "^"] for name, node in function.nodes.items()}
    groups: dict[bytes, list[str]] = {}
    for name, node in function.nodes.items():
        if _is_collective(node.op):
            groups.setdefault(_instance_of(function, node), []).append(name)
    for members in groups.values():
        addends = [sources[name][0] for name in members]
        sources.update((name, addends) for name in members)
    return sources


def _instance_of(function: Function, node: Any) -> bytes:
    if node.op != "CollectiveReduceV2":
        return bytes(node.attr["shared_name" if node.op == "NcclAllReduce" else "instance_key"].SerializeToString())
    key = function.nodes.get(node.input[3].partition(":")[0])
    return bytes(key.attr["value"].SerializeToString() if key and key.op == "Const" else node.name.encode())


def _in_order(function: Function, sources: dict[str, list[str]]) -> Iterator[Any]:
    """As they were made, except where one was given a later node's output afterwards."""
    done: set[str] = set()
    stack = list(function.nodes)[::-1]
    entered: set[str] = set()
    while stack:
        name = stack[-1]
        if name not in entered:
            entered.add(name)
            controls = (each[1:] for each in function.nodes[name].input if each[0] == "^")
            needs = (*(source.partition(":")[0] for source in sources[name]), *controls)
            stack += [need for need in needs if need in function.nodes and need not in entered]
        elif stack.pop() not in done:
            done.add(name)
            yield function.nodes[name]


def cells_in(items: Sequence[Item]) -> list[Cell]:
    for item in items:
        if isinstance(item, Missing):
            raise NotRun(item.reason)
    return [item for item in items if isinstance(item, Cell)]
