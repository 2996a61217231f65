"""TensorFlow's private API. Beside the patch points in `hooks`, this is the only file that names any."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.pyct import origin_info
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import backprop, context, execute
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import gradients_util, resource_variable_ops

from ...core.base.locations import Locator

__all__ = ["backprop", "execute", "gradients_util", "origin_info", "pywrap_tf_session", "pywrap_tfe"]

_KERAS = tuple(f"-packages{os.sep}{package}{os.sep}" for package in ("keras", "tf_keras"))
LOCATOR = Locator(os.path.dirname(tf.__file__), generated_code=(*_KERAS, "__autograph_generated_file"))
# A user's frame that is further out than one of these called the function, and is not part of it.
TRACING_FUNCTIONS = ("func_graph_from_py_func",)
MUST_COMPILE = "_XlaMustCompile"
FunctionDef = function_pb2.FunctionDef
Context = context.Context
op_def = op_def_registry.get
_run = execute.quick_execute
# The base of every variable, module, layer and optimizer.
Trackable = next(kind for kind in tf.Module.__mro__ if kind.__name__ == "Trackable")


def run(name: str, outputs: int, inputs: Sequence[Any], attrs: Sequence[Any] = ()) -> list[Any]:
    """An op or a registered function, unseen by tapes and by the probe."""
    return _run(name, outputs, list(inputs), tuple(attrs) or None, context.context()) or []


def definition_of(function: str) -> Any:
    return context.context().get_function_def(function)


def register(definition: Any) -> None:
    context.context().add_function_def(definition)


def unregister(function: str) -> None:
    context.context().remove_function(function)


def current_device() -> str:
    return str(context.context().device_name)


def current_scope() -> str:
    return str(context.context().scope_name or "")


def listen(callback: Any, on: bool) -> None:
    """For the eager ops of this thread that skip `execute.execute`."""
    here = context.context()
    if on != (callback in here.op_callbacks):
        (here.add_op_callback if on else here.remove_op_callback)(callback)


def number_of(tensor: Any) -> int:
    """Unlike an `id`, it is never used again."""
    return int(tensor._id)


def dtype_held_by(handle: Any) -> Any:
    return tf.as_dtype(handle._handle_data.shape_and_type[0].dtype)


def holds_numbers(handle: Any) -> bool:
    """False too for what is no variable's handle."""
    held = getattr(getattr(handle, "_handle_data", None), "shape_and_type", ())
    return len(held) == 1 and dtype_held_by(handle) not in (tf.string, tf.variant, tf.resource)


def variables_under(root: Any) -> list[Any]:
    """All that a checkpoint of it would hold."""
    saver = sys.modules[tf.train.Checkpoint.__module__]
    return [each for each in saver.list_objects(root) if isinstance(each, tf.Variable) or _is_keras_3_variable(each)]


def _is_keras_3_variable(held: Any) -> bool:
    return bool(getattr(type(held), "_should_act_as_resource_variable", False))


def trained_by(optimizer: Any, weights: Sequence[Any]) -> list[Any]:
    """In the order of its slots."""
    if hasattr(type(optimizer), "_create_all_weights"):
        slots = getattr(optimizer, "_optimizer", optimizer)._slots  # a loss scaler wraps the real one
        by_key = {getattr(each, "_unique_id", None): each for each in weights}
        found = [by_key[key] for key in slots if key in by_key]
    else:
        found = list(getattr(optimizer, "_trainable_variables", ()))
    return found or [each for each in weights if each.trainable]


def optimizer_templates(optimizer: Any, name: str) -> tuple[str, str]:
    """The start of a call that makes its slots, and the expression that lists them."""
    if hasattr(type(optimizer), "_create_all_weights"):
        return f"{name}._create_all_weights", f"{name}.variables()"
    return f"if not {name}.built: " * hasattr(optimizer, "built") + f"{name}.build", f"{name}.variables"


def variable_holding(value: Any) -> Any:
    """Unlike `tf.Variable`, no strategy or Keras scope gets to see it."""
    return resource_variable_ops.ResourceVariable(value, trainable=False)


def is_persistent(tape: Any) -> bool:
    return bool(tape._persistent)


def functions_traced_so_far() -> list[tuple[str, Any]]:
    """The name and the graph of each."""
    found = [
        each for each in gc.get_objects() if type(each).__name__ == "ConcreteFunction" and "_func_graph" in vars(each)
    ]
    return [(tf.compat.as_str(each.name), each.graph) for each in found]
