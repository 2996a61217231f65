"""Read norms and losses off the device together."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import tensorflow as tf

from ...oplist.base import arrays
from ..base import internals, kernels
from .graph_copies import GraphCopy


class Meter:
    """Adds reductions to a function, and hands their results out as one vector for each dtype."""

    def __init__(self, graph_copy: GraphCopy) -> None:
        self._graph_copy = graph_copy
        self._scalars: dict[Any, list[tuple[Hashable, str]]] = {}

    def total(self, label: Hashable, reference: str, dtype: Any, device: str = "") -> None:
        add, (reference, dtype) = self._graph_copy.add, self._widened(reference, dtype, device)
        flat = add("Reshape", [reference, self._graph_copy.constant([-1])], device, T=dtype, Tshape=tf.int32)
        total = add("Sum", [flat, self._graph_copy.constant(0)], device, T=dtype, Tidx=tf.int32)
        self._scalars.setdefault(dtype, []).append((label, total))

    def half_square(self, label: Hashable, reference: str, dtype: Any, device: str = "") -> None:
        reference, dtype = self._widened(reference, dtype, device)
        self._scalars.setdefault(dtype, []).append(
            (label, self._graph_copy.add("L2Loss", [reference], device, T=dtype))
        )

    def _widened(self, reference: str, dtype: Any, device: str) -> tuple[str, Any]:
        if dtype in (tf.float32, tf.float64):
            return reference, dtype
        return self._graph_copy.add("Cast", [reference], device, SrcT=dtype, DstT=tf.float32), tf.float32

    def finish(self) -> None:
        for dtype, scalars in self._scalars.items():
            labels, references = zip(*scalars)
            self._graph_copy.expose(
                Readings(labels), self._graph_copy.add("Pack", references, T=dtype, N=len(labels)), dtype
            )


class Readings(tuple):  # type: ignore[type-arg]
    """The label of a meter's vector: the labels of its elements."""


def readings_in(graph_copy: GraphCopy, extra: Sequence[Any]) -> dict[Hashable, list[float]]:
    found: dict[Hashable, list[float]] = {}
    for (labels, _), vector in zip(graph_copy.exposed, extra):
        for label, number in zip(labels, vector.numpy().tolist()) if isinstance(labels, Readings) else ():
            found.setdefault(label, []).append(number)
    return found


def norm_of(half_squares: Sequence[float]) -> float:
    return math.sqrt(2 * sum(half_squares))


@lru_cache(maxsize=64)
def _reader(dtypes: tuple[Any, ...]) -> GraphCopy:
    graph_copy = GraphCopy()
    graph_copy.definition.signature.is_stateful = True
    for at, dtype in enumerate(dtypes):
        graph_copy.expose(at, graph_copy.add("ReadVariableOp", [graph_copy.take(at, tf.resource)], dtype=dtype), dtype)
    return graph_copy.register()


def values_of(handles: Sequence[Any], dtypes: tuple[Any, ...]) -> list[Any]:
    """No copy is made until the variable is written."""
    return internals.run(_reader(dtypes).name, len(handles), handles) if handles else []


def assign(handle: Any, value: Any) -> None:
    internals.run("AssignVariableOp", 0, [handle, value], ("dtype", value.dtype.as_datatype_enum))


@lru_cache(maxsize=64)
def _meter(dtypes: tuple[Any, ...], losses: int) -> GraphCopy:
    graph_copy = GraphCopy()
    meter = Meter(graph_copy)
    for at, dtype in enumerate(dtypes):
        (meter.total if at < losses else meter.half_square)(at < losses, graph_copy.take(at, dtype), dtype)
    meter.finish()
    return graph_copy.register()


def read(losses: Sequence[Any], tensors: Sequence[Any]) -> tuple[float, float]:
    """The sum of the losses, and the norm of the other tensors."""
    inputs = [*losses, *tensors]
    if not inputs:
        return 0.0, 0.0
    graph_copy = _meter(tuple(tensor.dtype for tensor in inputs), len(losses))
    readings = readings_in(graph_copy, internals.run(graph_copy.name, graph_copy.outputs, inputs))
    norm = norm_of(readings.get(False, ()))
    return sum(readings.get(True, ())), careful_norm(tensors) if norm == math.inf else norm


def careful_norm(tensors: Sequence[Any]) -> float:
    """The squares of finite values can overflow."""
    values = [kernels.to_data(tensor) for tensor in tensors]
    return min(arrays.norm(values), 1e300) if all(map(arrays.is_finite, values)) else math.nan
