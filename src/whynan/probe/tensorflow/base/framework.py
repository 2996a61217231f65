"""TensorFlow as the shared replay code sees it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from ...core.capsule.archive import CapsuleError
from ...core.replay.results import Switch
from ...core.replay.templates import CodeTemplates
from ...core.trace.graph import Op
from ...oplist.base.nodes import Framework, Node, Place
from . import devices, internals, kernels
from .allowed_ops import LISTED

_SCRIPT = """\
import tensorflow as tf


def run(device, inputs):
    kind, _, index = device.replace("cuda", "gpu").partition(":")
    with tf.device(f"/device:{{kind.upper()}}:{{index or 0}}"):
        tensors = [tf.constant(each) for each in inputs]
        return tf.nest.flatten(tf.raw_ops.{name}({arguments}))[0].numpy()
"""


def _unpack_op(name: str, settings: dict[str, Any], device: str) -> Node:
    if name not in LISTED or internals.op_def(name) is None:
        raise CapsuleError(f"uses {name}, which is not among the ops that a capsule may run here")
    # Releases add attributes. One that this release lacks cannot matter to its kernel.
    known = {attribute.name for attribute in internals.op_def(name).attr}
    return kernels.node_for(name, name, {k: v for k, v in settings.items() if k in known}, Place(), device)


def _script_for(name: str, settings: dict[str, Any]) -> str:
    inputs, arguments, at = internals.op_def(name).input_arg, [], 0
    for argument, dtypes in zip(inputs, kernels.dtypes_of(inputs, settings)):
        is_list = argument.number_attr or argument.type_list_attr
        arguments.append(f"{argument.name}=tensors[{f'{at}:{at + len(dtypes)}' if is_list else at}]")
        at += len(dtypes)
    inferred = {each for argument in inputs for each in (argument.type_attr, argument.number_attr)}
    arguments += [f"{key}={value!r}" for key, value in settings.items() if key not in inferred]
    return _SCRIPT.format(name=name, arguments=", ".join(arguments))


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(True)


def _switches_for(op: Op) -> dict[str, Switch]:
    uses_tf32 = getattr(tf.config.experimental, "tensor_float_32_execution_enabled", bool)()  # since 2.4
    is_product = any(part in op.name for part in ("MatMul", "Conv", "Einsum"))
    if uses_tf32 and is_product and op.device.startswith("cuda") and any(v.dtype == "float32" for v in op.inputs):
        return {"tf32_off": Switch("tf.config.experimental.enable_tensor_float_32_execution(False)", _without_tf32)}
    return {}


FRAMEWORK = Framework(
    name="tensorflow",
    templates=CodeTemplates(
        at_least="tf.maximum({x}, {low})",
        at_most="tf.minimum({x}, {high})",
        between="tf.clip_by_value({x}, {low}, {high})",
        ridge="({x} + 1e-4 * tf.linalg.diag(tf.linspace(1.0, 2.0, {x}.shape[-1])))",
        finite_mask="tf.where(mask, -1e9, x)  # -1e4 in float16",
        fill_missing="x = tf.where(tf.math.is_finite(x), x, 0.0)",
        on_cpu='with tf.device("/CPU:0"): ...  # around the {op}; jit_compile=True ignores it',
        modules={"tf": "tensorflow"},
        stable={
            "softplus": "tf.nn.softplus",
            "log_sigmoid": "tf.math.log_sigmoid",
            "log_softmax": "tf.nn.log_softmax",
            "logsumexp": "tf.reduce_logsumexp",
        },
        part_in={
            dtype: f'tf.cast(x, tf.{dtype})  # each operand, and the result back; for a Keras layer, dtype="{dtype}"'
            for dtype in ("float32", "float64")
        },
        all_in={
            "bfloat16": 'keras.mixed_precision.set_global_policy("mixed_bfloat16")',
            "float32": 'keras.mixed_precision.set_global_policy("float32")  # and no cast to a narrower dtype',
            "float64": 'keras.backend.set_floatx("float64")',
        },
    ),
    describe_stack=devices.describe_stack,
    choose_device=devices.choose,
    unpack_op=_unpack_op,
    script_for=_script_for,
    bfloat16=tf.bfloat16.as_numpy_dtype,
    switches_for=_switches_for,
)
