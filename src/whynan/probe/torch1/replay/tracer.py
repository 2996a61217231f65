"""Feed the core's tracer: forward ops as they are called, and backward ones from hooks on their nodes."""

from __future__ import annotations

import math
import weakref
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.trace.failure_kinds import is_elementwise
from ...core.trace.graph import Input, Op, Role, Value
from ...oplist.base.nodes import Cell, Node, Place
from ...oplist.diagnose.tracer import Tracer, value_of
from ..base import internals
from ..record.calls import Args, Kwargs, tensors_in, writes_in_place

_KINDS = {"truediv": "div", "true_divide": "div", "divide": "div", "inverse": "linalg_inv", "det": "linalg_det",
          "logdet": "linalg_det", "solve": "linalg_solve", "svd": "linalg_svd", "frobenius_norm": "norm",
          "linalg_norm": "norm", "cdist": "cdist_forward", "arccos": "acos", "arcsin": "asin"}  # fmt: skip
_REFLECTED = frozenset(f"__r{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "matmul"))
_IGNORE_FIRST_OPERAND = ("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_")


def array_of(tensor: Tensor) -> Any:
    values = internals.dense_part(tensor.detach()).cpu()
    return (values.float() if values.dtype is torch.bfloat16 else values).numpy()


class StepTracer:
    def __init__(self) -> None:
        self._tracer = Tracer()
        self.ops = self._tracer.ops
        self._known: dict[int, tuple[weakref.ref[Tensor], int, Value]] = {}
        # By the id of a base: what was last written to it, or to a view of it.
        self._written: dict[int, Value] = {}
        self._makers: dict[Any, tuple[Op, Place]] = {}
        self._arriving: dict[Any, list[Value]] = {}

    def note_given(self, tensor: Tensor, given: Input) -> Value:
        return self._remember(tensor, value_of(Cell(array_of(tensor), given)))

    def _remember(self, tensor: Tensor, value: Value) -> Value:
        value.dtype = str(tensor.dtype).rpartition(".")[2]
        self._known[id(tensor)] = weakref.ref(tensor), internals.version_of(tensor), value
        return value

    def value_of(self, tensor: Tensor) -> Value:
        reference, version, value = self._known.get(id(tensor), (None, 0, None))
        if value is not None and reference is not None and reference() is tensor:
            if version == internals.version_of(tensor):
                return value
            written = self._written.get(id(internals.base_of(tensor)))
            if written is not None:
                return self._add("alias", Place(), [Cell(None, value=v) for v in (value, written)], [tensor]).outputs[0]
        return self.note_given(tensor, Input(Role.UNTRACED))

    def before(self, name: str, args: Args, kwargs: Kwargs) -> tuple[list[Cell], list[Any]]:
        """The operands as they are now, and their autograd nodes."""
        nodes = [tensor.grad_fn for tensor in tensors_in((args, kwargs))]
        if name in _REFLECTED:
            args = args[::-1]
        elif name in _IGNORE_FIRST_OPERAND or name.endswith("_like") or name.startswith("new_"):
            args = args[1:]
        elif name in ("batch_norm", "instance_norm") and args[5] is True:  # it only writes the running statistics
            args = args[:3]
        shows_numbers, cells = is_elementwise(_kind(name)), []
        for operand in (*args, *(value for key, value in kwargs.items() if key != "out")):
            if type(operand) in (int, float) and (shows_numbers or not math.isfinite(operand)):
                cells.append(Cell(np.asarray(float(operand)), Input(Role.CONSTANT)))
            for tensor in tensors_in(operand):
                data = array_of(tensor)
                cells.append(Cell(data.copy() if writes_in_place(name) else data, value=self.value_of(tensor)))
        return cells, nodes

    def after(self, name: str, place: Place, before: tuple[list[Cell], list[Any]], results: list[Tensor]) -> None:
        op = self._add(name, place, before[0], results)
        if op.kind == "cross_entropy_loss" and op.outputs[0].nan and not any(value.bad for value in op.inputs):
            op.kind = "nll_loss"
        if writes_in_place(name):
            self._written[id(internals.base_of(results[0]))] = op.outputs[0]
        for node in internals.nodes_behind(results, stop_at=before[1]):
            self._makers.setdefault(node, (op, replace(place, phase="backward", forward=op.index)))

    def _add(self, name: str, place: Place, inputs: list[Cell], results: list[Tensor]) -> Op:
        device = str(results[0].device)
        node = Node(len(self.ops), _plain(name), _kind(name), lambda *_: [], place, device)
        self._tracer.apply(lambda *_: [Cell(array_of(result)) for result in results], node, inputs)
        self._tracer.isolated_ops.clear()
        for result, value in zip(results, self.ops[-1].outputs):
            self._remember(result, value)
        return self.ops[-1]

    def follow_backward(self, roots: list[Tensor]) -> None:
        for node in internals.nodes_behind(roots):
            if node.next_functions:
                # A hook that held its own node would never be collected.
                arriving = self._arriving.setdefault(node, [])
                onward = [(self._arriving.setdefault(to, [])) for to, _ in node.next_functions]
                hook = partial(_derived, weakref.ref(self), type(node).__name__, self._makers.get(node), arriving)
                node.register_hook(partial(hook, onward))

    def derived(self, name: str, maker: tuple[Op, Place] | None, arriving: list[Value], results: list[Tensor]) -> Op:
        saved = [*maker[0].inputs, *maker[0].outputs] if maker else []
        inputs = [Cell(None, value=value) for value in (*arriving, *saved)]
        return self._add(name, maker[1] if maker else Place("backward"), inputs, results)

    def gradient_of(self, leaf: Tensor) -> Value | None:
        """None if only the sum of its parts is bad."""
        parts = (values for node, values in self._arriving.items() if getattr(node, "variable", None) is leaf)
        return next((value for value in next(parts, []) if value.bad), None)


def _derived(tracer: Any, name: str, maker: Any, arriving: list[Value], onward: Any, results: Any, _: Any) -> None:
    sent = [(result, to) for result, to in zip(results, onward) if result is not None]
    if sent:
        op = tracer().derived(name, maker, arriving, [result for result, _ in sent])
        for value, (_, to) in zip(op.outputs, sent):
            to.append(value)


def _plain(name: str) -> str:
    is_variant = name in _REFLECTED or (name.startswith("__i") and writes_in_place(name))
    return name[3 * is_variant :].strip("_").replace("truediv", "div")


def _kind(name: str) -> str:
    return _KINDS.get(_plain(name), _plain(name))
