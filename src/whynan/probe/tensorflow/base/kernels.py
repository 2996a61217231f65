"""Run one TensorFlow op on NumPy arrays. An op's settings are its attributes, as JSON."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Hashable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from ...core.base.errors import NotRun
from ...oplist.base.nodes import Node, Place
from . import devices, internals
from .allowed_ops import LISTED

_KINDS = {
    "RealDiv": "div", "FloorDiv": "floor_divide", "FloorMod": "remainder", "AddV2": "add", "Inv": "reciprocal",
    "Log1p": "log1p", "MatrixInverse": "linalg_inv", "MatrixSolve": "linalg_solve", "Cholesky": "linalg_cholesky",
    "MatrixTriangularSolve": "triangular_solve", "MatrixSolveLs": "linalg_lstsq", "SelfAdjointEigV2": "linalg_eigh",
    "Svd": "linalg_svd", "Qr": "linalg_qr", "Lu": "linalg_lu", "MatrixDeterminant": "linalg_det", "TopKV2": "topk",
    "LogMatrixDeterminant": "linalg_slogdet", "EuclideanNorm": "norm", "CTCLoss": "ctc_loss", "CTCLossV2": "ctc_loss",
}  # fmt: skip


@lru_cache(maxsize=None)
def kind_of(op: str) -> str:
    return _KINDS.get(op) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", op).lower()


@lru_cache(maxsize=None)
def _attribute_types(op: str) -> dict[str, str]:
    return {attribute.name: attribute.type for attribute in internals.op_def(op).attr}


def settings_of_node(node: Any, only: Container[str] | None = None) -> dict[str, Any]:
    return {
        a.name: _plain(a.type, _unwrap(a.type, node.attr.get(a.name, a.default_value)))
        for a in internals.op_def(node.op).attr
        if only is None or a.name in only
    }


def settings_of_call(op: str, attrs: Sequence[Any]) -> dict[str, Any]:
    types, pairs = _attribute_types(op), zip(attrs[::2], attrs[1::2])
    return {name: _plain(types[name], value) for name, value in pairs if name in types and value is not None}


def _unwrap(kind: str, value: Any) -> Any:
    field = {"string": "s", "int": "i", "float": "f", "bool": "b"}.get(item := _item_of(kind), item)
    return getattr(value if item == kind else value.list, field)


def _item_of(kind: str) -> str:
    return kind[len("list(") : -1] if kind.startswith("list(") else kind


def _plain(kind: str, value: Any) -> Any:
    if kind != _item_of(kind):
        return [_plain(_item_of(kind), item) for item in value]
    if kind == "type":
        return tf.as_dtype(value).name
    if kind == "shape":
        shape = tf.TensorShape(value)
        return None if shape.rank is None else shape.as_list()
    if kind == "string":
        return value.decode("latin-1") if isinstance(value, bytes) else value
    if kind not in ("int", "float", "bool"):
        raise NotRun(f"an op with a {kind} attribute cannot be run alone")
    return {"int": int, "float": float, "bool": bool}[kind](value)


def _for_kernel(kind: str, value: Any) -> Any:
    if kind != _item_of(kind):
        return [_for_kernel(_item_of(kind), item) for item in value]
    if kind == "type":
        return tf.as_dtype(value).as_datatype_enum
    return value.encode("latin-1") if kind == "string" else value


def with_defaults(op: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    missing = (a for a in internals.op_def(op).attr if a.name not in settings and a.HasField("default_value"))
    return {**{a.name: _plain(a.type, _unwrap(a.type, a.default_value)) for a in missing}, **settings}


def dtypes_of(arguments: Sequence[Any], settings: Mapping[str, Any]) -> list[list[str]]:
    """For each input or output argument of an op, the dtype of each tensor in it."""

    def of(argument: Any) -> list[str]:
        if argument.type_list_attr:
            return list(settings[argument.type_list_attr])
        dtype = settings[argument.type_attr] if argument.type_attr else tf.as_dtype(argument.type).name
        return [dtype] * (settings[argument.number_attr] if argument.number_attr else 1)

    return [of(argument) for argument in arguments]


def to_tensor(data: Any) -> Any:
    return tf.constant(data) if isinstance(data, np.ndarray) else data


def to_data(tensor: Any) -> Any:
    dtype = tensor.dtype
    is_numeric = dtype.is_floating or dtype.is_integer or dtype.is_bool or dtype.is_complex
    return np.asarray(tensor.numpy()) if is_numeric else tensor


def run(op: str, settings: Mapping[str, Any], tensors: list[Any]) -> list[Any]:
    definition, settings, types = internals.op_def(op), with_defaults(op, settings), _attribute_types(op)
    # TensorFlow 2.3 aborts the process on a dtype that it does not expect.
    wanted = [dtype for argument in dtypes_of(definition.input_arg, settings) for dtype in argument]
    is_allowed = all(
        tf.as_dtype(settings[attribute.name]).as_datatype_enum in attribute.allowed_values.list.type
        for attribute in definition.attr
        if attribute.type == "type" and attribute.HasField("allowed_values")
    )
    if not is_allowed or wanted != [tensor.dtype.name for tensor in tensors]:
        raise NotRun(f"{op} takes no {', '.join(dict.fromkeys(tensor.dtype.name for tensor in tensors))}")
    attrs = [each for name, value in settings.items() for each in (name, _for_kernel(types[name], value))]
    return run_or_not(op, sum(map(len, dtypes_of(definition.output_arg, settings))), tensors, attrs)


def run_or_not(name: str, outputs: int, tensors: Sequence[Any], attrs: Sequence[Any] = ()) -> list[Any]:
    try:
        return internals.run(name, outputs, tensors, attrs)
    except tf.errors.ResourceExhaustedError:
        raise NotRun("it ran out of memory") from None
    except tf.errors.OpError as error:
        raise NotRun(
            f"TensorFlow raised {type(error).__name__}: {error.message.strip().splitlines()[0][:150]}"
        ) from None


def swapped(op: str, settings: Mapping[str, Any], swaps: Mapping[str, str]) -> dict[str, Any]:
    if swaps and op == "Bitcast":
        raise NotRun("Bitcast depends on its exact dtype")
    types, settings = _attribute_types(op), with_defaults(op, settings)
    return {name: swaps.get(value, value) if types[name] == "type" else value for name, value in settings.items()}


def _compute(op: str, settings: dict[str, Any], inputs: list[Any], device: str, swaps: Mapping[str, str]) -> list[Any]:
    with tf.device(devices.spec_of(device)):
        return [to_data(tensor) for tensor in run(op, swapped(op, settings, swaps), list(map(to_tensor, inputs)))]


def node_for(key: Hashable, op: str, settings: dict[str, Any], place: Place, device: str) -> Node:
    fits_json = all(math.isfinite(value) for value in settings.values() if isinstance(value, float))
    portable = with_defaults(op, settings) if op in LISTED and fits_json else None
    is_random = bool(re.search("Random|TruncatedNormal|Multinomial", op)) and "KeyCounter" not in op
    return Node(key, op, kind_of(op), partial(_compute, op, settings), place, device, is_random, portable)
