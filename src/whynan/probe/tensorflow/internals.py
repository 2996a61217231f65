"""TensorFlow's private API. Beside the patch points in `hooks`, this is the only file that names any."""

from __future__ import annotations

import gc
import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import backprop, context, execute
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import gradients_util, resource_variable_ops

from ..core.sites import Locator

__all__ = ["backprop", "execute", "gradients_util", "pywrap_tf_session", "pywrap_tfe"]

_KERAS = tuple(f"-packages{os.sep}{package}{os.sep}" for package in ("keras", "tf_keras"))
LOCATOR = Locator(os.path.dirname(tf.__file__), generated_code=(*_KERAS, "__autograph_generated_file"))
# A user's frame that is further out than one of these called the function, and is not part of it.
TRACING_FUNCTIONS = ("func_graph_from_py_func",)
MUST_COMPILE = "_XlaMustCompile"
FunctionDef = function_pb2.FunctionDef
Context = context.Context
op_def = op_def_registry.get
_run = execute.quick_execute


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
