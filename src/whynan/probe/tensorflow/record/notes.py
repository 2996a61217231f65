"""What is known only while a graph is traced: its losses and gradients, and which op each derivative belongs to."""

from __future__ import annotations

import re
import tempfile
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import tensorflow as tf

from ...core.base.locations import Site
from ...oplist.base.nodes import Place
from ...oplist.monitor import LEAST_OWN_SCALE
from ..base import internals
from . import source_lines

LOSS_SCALERS = ("scale_loss", "get_scaled_loss")
_ATTRIBUTE = "_whynan_notes"
_OLD_AUTOGRAPH_FILE = re.compile(re.escape(tempfile.gettempdir()) + r".tmp\w{8}\.py")
_REPLICA = re.compile(r"(?:^|/)replica_(\d+)/")
_serial = count()
by_function: weakref.WeakValueDictionary[str, Notes] = weakref.WeakValueDictionary()


@dataclass
class Differentiation:
    """One `GradientTape.gradient` with respect to weights. Tensors go by their names in the graph."""

    losses: list[str]
    scale: str | None
    gradients: list[str]
    # The positions in the graph of the ops that it made.
    ops: range
    # If the loss is a product that may be a hand-written scaler's: the op, and which operand is the scale.
    product: tuple[str, int] | None = None


class Notes:
    """They hang on their graph, and die with it."""

    def __init__(self, graph: Any) -> None:
        self.graph, self.serial = graph, next(_serial)
        self.differentiations: list[Differentiation] = []
        self._forward_ops: dict[int, Any] = {}
        self._numbers: dict[str, int] = {}
        self._inner: list[Notes] = []
        outer = getattr(graph, "outer_graph", None)
        if getattr(outer, "building_function", False):
            notes_of(outer)._inner.append(self)  # nothing else keeps the graph of a branch or a loop

    def differentiated(self, targets: Sequence[Any], gradients: Sequence[Any], first_op: int) -> None:
        scale = None
        if len(targets) == 1 and self._holds(targets[0]) and _is_scaling(targets[0].op):
            targets, scale = targets[0].op.inputs[:1], targets[0].op.inputs[1].name
        product = _product(targets[0]) if scale is None and len(targets) == 1 and self._holds(targets[0]) else None
        losses, gradients = ([each.name for each in part if self._holds(each)] for part in (targets, gradients))
        self.differentiations.append(Differentiation(losses, scale, gradients, self.ops_since(first_op), product))

    def _holds(self, tensor: Any) -> bool:
        return getattr(tensor, "graph", None) is self.graph and tensor.dtype.is_floating

    def ops_since(self, version: int) -> range:
        return range(version, self.graph.version)

    def derived(self, forward_op: Any, version_before: int) -> None:
        for number in self.ops_since(version_before):
            self._forward_ops.setdefault(number, forward_op)

    def key_of(self, name: str) -> Hashable:
        return self.serial, name

    def place_of(self, name: str) -> Place | None:
        try:
            op = self.graph.get_operation_by_name(name)
        except (KeyError, AttributeError):  # a graph is taken apart once its function is gone
            return None
        if name not in self._numbers:
            self._numbers = {each.name: number for number, each in enumerate(self.graph.get_operations())}
        number = self._numbers[name]
        forward = self._forward_ops.get(number)
        if forward is not None:
            return _place(forward, "backward", notes_of(forward.graph).key_of(forward.name))
        if any(number in each.ops for each in self.differentiations):
            return _place(op, "backward")
        is_last = self.differentiations and number >= self.differentiations[-1].ops.stop
        return _place(op, "update" if is_last else "forward")


def notes_of(graph: Any) -> Notes:
    if not hasattr(graph, _ATTRIBUTE):
        setattr(graph, _ATTRIBUTE, Notes(graph))
    notes: Notes = getattr(graph, _ATTRIBUTE)
    return notes


def current() -> Notes:
    return notes_of(tf.compat.v1.get_default_graph())


def module_in(scope: str) -> str | None:
    return ".".join(filter(None, _REPLICA.sub("/", scope).split("/"))) or None


def _is_scaling(op: Any) -> bool:
    return op.type == "Mul" and any(frame.name in LOSS_SCALERS for frame in op.traceback or ())


def _product(loss: Any) -> tuple[str, int] | None:
    for slot, operand in enumerate(loss.op.inputs) if loss.op.type == "Mul" and loss.shape.rank == 0 else ():
        while operand.op.type in ("Cast", "Identity"):
            operand = operand.op.inputs[0]
        is_large = operand.op.type == "Const" and tf.get_static_value(operand) >= LEAST_OWN_SCALE
        if is_large or operand.op.type in ("Placeholder", "ReadVariableOp"):
            return loss.op.name, slot
    return None


def _place(op: Any, phase: str, forward: Hashable | None = None) -> Place:
    stack = [Site(frame.filename, frame.lineno, frame.name) for frame in op.traceback or ()][::-1]
    stack = [source_lines.corrected(site) for site in stack if not _OLD_AUTOGRAPH_FILE.fullmatch(site.file)]
    traced_at = [depth for depth, site in enumerate(stack) if site.function in internals.TRACING_FUNCTIONS]
    inside = stack[: max(traced_at, default=len(stack))]
    site, inner_site = internals.LOCATOR.choose(inside)
    replica = _REPLICA.search(op.name)
    return Place(
        phase,
        site or internals.LOCATOR.choose(stack)[0],
        inner_site,
        module_in(op.name.rpartition("/")[0] + "/"),
        int(replica[1]) if replica else None,
        forward,
        frozenset((each.file, each.function) for each in inside),
    )
