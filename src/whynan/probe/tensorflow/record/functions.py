"""A registered function's definition, and what it does to the resources that it is given."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tensorflow as tf

from ...oplist.base.nodes import Place
from ..base import internals, kernels
from . import notes

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
LOOPS = ("While", "StatelessWhile")
# Their results cannot be computed again, so the live run hands them over.
FETCHES = re.compile(r"(MultiDevice)?IteratorGetNext|LookupTableFind")
DRAWS = re.compile(r"Random|(Parameterized)?TruncatedNormal|Multinomial|.*CandidateSampler|SampleDistorted")
PYTHON = re.compile(r"(Eager)?PyFunc")
_UPDATES = ("ResourceApply", "ResourceSparseApply")
_WRITES = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign", *_UPDATES)
_GENERATORS = ("RngReadAndSkip", "RngSkip", "Stateful")


def is_tapped(op: str) -> bool:
    return bool(FETCHES.match(op) or DRAWS.match(op) or PYTHON.match(op))


def lost_batch(path: object) -> str:
    if path is None:
        return "one call takes several batches. For a verdict, set steps_per_execution=1, or take one step a call"
    return "the batch that it fetched was lost with the error"


def writes_variables(op: str) -> bool:
    return op.startswith((*_WRITES, *_GENERATORS)) and op not in CALLS


@dataclass
class Variable:
    dtype: Any
    is_written: bool = False
    # An optimizer's kernel updates it.
    is_weight: bool = False


class Function:
    def __init__(self, name: str, library: dict[str, Function] | None = None) -> None:
        self.name, self.definition = name, internals.definition_of(name)
        self.nodes: dict[str, Any] = {node.name: node for node in self.definition.node_def}
        self.arguments: list[Any] = list(self.definition.signature.input_arg)
        self.notes = notes.by_function.get(name)
        self.is_compiled = (
            internals.MUST_COMPILE in self.definition.attr and self.definition.attr[internals.MUST_COMPILE].b
        )
        self._library = {} if library is None else library
        self._places: dict[str, Place | None] = {}

    def callee(self, name: str) -> Function:
        if name not in self._library:
            self._library[name] = Function(name, self._library)
        return self._library[name]

    def callees(self, node: Any) -> list[Function]:
        if node.op not in (*CALLS, *BRANCHES, *LOOPS):
            return []
        return [self.callee(reference.name) for reference in function_references(node)]

    def everything(self) -> Iterator[Function]:
        """This function, and all that it calls."""
        unvisited, seen = [self], {self}
        while unvisited:
            function = unvisited.pop()
            yield function
            fresh = {callee for node in function.nodes.values() for callee in function.callees(node)} - seen
            seen |= fresh
            unvisited += fresh

    def key_of(self, node: str) -> Hashable:
        return self.notes.key_of(node) if self.notes else (self.name, node)

    def place_of(self, node: str) -> Place | None:
        if node not in self._places:
            self._places[node] = self.notes.place_of(node) if self.notes else None
        return self._places[node]

    @property
    def differentiations(self) -> list[notes.Differentiation]:
        return self.notes.differentiations if self.notes else []

    def outputs_of(self, node: Any) -> list[tuple[str, Any]]:
        """The reference and the dtype of each."""
        arguments = internals.op_def(node.op).output_arg
        named = {name for each in arguments for name in (each.type_attr, each.type_list_attr, each.number_attr) if name}
        settings = kernels.settings_of_node(node, named)
        return [
            (f"{node.name}:{argument.name}:{index}", tf.as_dtype(dtype))
            for argument, dtypes in zip(arguments, kernels.dtypes_of(arguments, settings))
            for index, dtype in enumerate(dtypes)
        ]

    def find(self, tensor: str) -> tuple[str, Any] | None:
        """From a tensor's name in the graph to its reference and dtype here."""
        name, _, index = tensor.rpartition(":")
        return self.outputs_of(self.nodes[name])[int(index)] if name in self.nodes else None

    @cached_property
    def variables(self) -> dict[int, Variable]:
        """By the position of their handles among the arguments. Other resources, such as iterators, are absent."""
        positions = {each.name: at for at, each in enumerate(self.arguments) if each.type == tf.resource}
        found: dict[int, Variable] = {}
        for node in self.nodes.values():
            for slot, source in enumerate(node.input):
                at = positions.get(source)
                if at is not None and node.op == "Identity":
                    positions[f"{node.name}:output:0"] = at
                elif at is not None and node.op in LOOPS:
                    positions[f"{node.name}:output:{slot}"] = at
                for use in self._uses(node, slot) if at is not None else ():
                    known = found.setdefault(at, Variable(use.dtype))  # type: ignore[arg-type]
                    known.is_written |= use.is_written
                    known.is_weight |= use.is_weight
        return found

    def _uses(self, node: Any, slot: int) -> Iterator[Variable]:
        position = slot - (node.op in BRANCHES)
        yield from (callee.variables[position] for callee in self.callees(node) if position in callee.variables)
        if node.op.startswith(_GENERATORS) and node.op not in CALLS:
            yield Variable(tf.int64, is_written=True)
        elif node.op == "ReadVariableOp" or node.op.startswith(("ResourceGather", *_WRITES)):
            dtype = tf.as_dtype(node.attr["dtype" if "dtype" in node.attr else "T"].type)
            yield Variable(dtype, writes_variables(node.op), slot == 0 and node.op.startswith(_UPDATES))


def function_references(node: Any) -> list[Any]:
    """For a branch, in the order that its selector indexes: an If's `else` comes first."""
    if "branches" in node.attr:
        return list(node.attr["branches"].list.func)
    return [node.attr[name].func for name in ("f", "else_branch", "then_branch", "cond", "body") if name in node.attr]
