"""Write functions of the probe's own, and edited copies of the user's. The user's own are never changed."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterator, Sequence
from itertools import count
from typing import Any, Callable, Tuple

import tensorflow as tf

from ..base import internals
from .functions import CALLS, Function, function_references

PREFIX = "whynan/"
# The names of the call nodes that lead to a function; None inside a branch or a loop, where no value can get out.
Path = Tuple[str, ...]
_serial = count()


class GraphCopy:
    def __init__(self, original: Function | None = None) -> None:
        self.definition = internals.FunctionDef()
        if original is not None:
            self.definition.CopyFrom(original.definition)
        self.name = self.definition.signature.name = f"{original.name if original else ''}_whynan_{next(_serial)}"
        # The label and dtype of each argument and result that was added, in order.
        self.taken: list[tuple[Hashable, Any]] = []
        self.exposed: list[tuple[Hashable, Any]] = []
        self._callees: list[GraphCopy] = []
        self._original = original

    def add(self, op: str, inputs: Sequence[str], device: str = "", **attributes: Any) -> str:
        """Returns the reference to its first output."""
        node = self.definition.node_def.add(name=f"{PREFIX}{next(_serial)}", op=op, input=inputs, device=device)
        for name, value in attributes.items():
            if isinstance(value, tf.DType):
                node.attr[name].type = value.as_datatype_enum
            elif isinstance(value, int):
                node.attr[name].i = value
            else:
                node.attr[name].tensor.CopyFrom(value)
        return f"{node.name}:{internals.op_def(op).output_arg[0].name}:0"

    def after(self, controls: Sequence[str]) -> str:
        """One control input that stands for many."""
        return "^" + str(self.definition.node_def.add(name=f"{PREFIX}{next(_serial)}", op="NoOp", input=controls).name)

    def constant(self, value: Any) -> str:
        return self.add("Const", [], dtype=tf.int32, value=tf.make_tensor_proto(value, tf.int32))

    def take(self, label: Hashable, dtype: Any) -> str:
        name = f"whynan_in_{len(self.taken)}"
        self.definition.signature.input_arg.add(name=name, type=dtype.as_datatype_enum)
        self.definition.attr.pop("_input_shapes", None)
        self.taken.append((label, dtype))
        return name

    def expose(self, label: Hashable, reference: str, dtype: Any) -> None:
        name = f"whynan_out_{len(self.exposed)}"
        self.definition.signature.output_arg.add(name=name, type=dtype.as_datatype_enum)
        self.definition.ret[name] = reference
        self.exposed.append((label, dtype))

    def replace(self, node: Any, replacements: dict[str, str]) -> None:
        """Make a node do nothing, and give its readers other values."""
        node.op = "NoOp"
        node.ClearField("attr")
        _forget_output_types(node)
        node.input[:] = [source for source in node.input if source.startswith("^")]
        for reader in self.definition.node_def if replacements else ():
            reader.input[:] = [replacements.get(source, source) for source in reader.input]
        for name, source in list(self.definition.ret.items()):
            self.definition.ret[name] = replacements.get(source, source)

    @property
    def outputs(self) -> int:
        return len(self.definition.signature.output_arg)

    def register(self) -> GraphCopy:
        """For as long as this object lives."""
        for callee in self._callees:
            callee.register()
        internals.register(self.definition)
        weakref.finalize(self, _unregister, self.name).atexit = False
        return self

    def differs(self) -> bool:
        assert self._original is not None
        self.definition.signature.name = self._original.name
        differs = bool(self.definition != self._original.definition)
        self.definition.signature.name = self.name
        return differs

    def call_edited(self, node: Any, reference: Any, callee: GraphCopy) -> None:
        self._callees.append(callee)
        reference.name = callee.name
        if node.op not in CALLS:
            return
        _forget_output_types(node)
        arguments = [self.take(label, dtype) for label, dtype in callee.taken]
        first_control = sum(not source.startswith("^") for source in node.input)
        node.input[:] = [*node.input[:first_control], *arguments, *node.input[first_control:]]
        node.attr["Tin"].list.type.extend(dtype.as_datatype_enum for _, dtype in callee.taken)
        for label, dtype in callee.exposed:
            self.expose(label, f"{node.name}:output:{len(node.attr['Tout'].list.type)}", dtype)
            node.attr["Tout"].list.type.append(dtype.as_datatype_enum)


def _forget_output_types(node: Any) -> None:
    node.attr.pop("_output_shapes", None)
    if hasattr(node, "experimental_type"):  # since 2.6
        node.ClearField("experimental_type")


def _unregister(name: str) -> None:
    with contextlib.suppress(Exception):  # the context may be gone already
        internals.unregister(name)


Edit = Callable[[GraphCopy, Function, "Path | None"], None]


def edited(function: Function, edit: Edit, path: Path | None = ()) -> GraphCopy:
    """Apply `edit` to a copy of the function, and of each one that it calls."""
    graph_copy = GraphCopy(function)
    for node in list(graph_copy.definition.node_def):
        for reference, callee in zip(function_references(node), function.callees(node)):
            inner = edited(callee, edit, path_into(path, node, callee))
            if inner.differs():
                graph_copy.call_edited(node, reference, inner)
    edit(graph_copy, function, path)
    return graph_copy


def path_into(path: Path | None, node: Any, callee: Function) -> Path | None:
    # The graph optimiser swaps such a function for another of the same signature.
    is_swappable = "api_implements" in callee.definition.attr
    return (*path, node.name) if path is not None and node.op in CALLS and not is_swappable else None


def reached(function: Function, path: Path | None = ()) -> Iterator[tuple[Function, Path | None]]:
    yield function, path
    for node in function.nodes.values():
        for callee in function.callees(node):
            yield from reached(callee, path_into(path, node, callee))
