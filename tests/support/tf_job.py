"""Scripts for both TensorFlows, and a second logical device with a faulty kernel."""

import pytest
from harness import SUPPORT, Job, environment_python

PRELUDE = (SUPPORT / "toy_tensorflow.py").read_text() + "\n\n"

# It sits beneath the probe, as a kernel does: on eager ops, and on the nodes of each function as it is first run.
FAULTY_KERNEL = """\
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context

OP, FACTOR = "Softsign", 1e30
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
execute, rebuilt = pywrap_tfe.TFE_Py_Execute, {}


def with_fault(name):
    if name not in rebuilt:
        function = context.context().get_function_def(name)
        function.signature.name = rebuilt[name] = name + "_faulty"
        for node in list(function.node_def):
            if "f" in node.attr and node.attr["f"].func.name:
                node.attr["f"].func.name = with_fault(node.attr["f"].func.name)
            if node.op == OP and node.device.endswith("CPU:1"):
                factor = function.node_def.add(name=node.name + "_factor", op="Const")
                factor.attr["dtype"].type = 1
                factor.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(FACTOR, tf.float32))
                sound = function.node_def.add(name=node.name + "_sound", op=OP, input=node.input, attr=node.attr)
                node.op, node.input[:] = "Mul", [sound.name + ":activations:0", factor.name + ":output:0"]
                for reader in function.node_def:
                    reader.input[:] = [i.replace(node.name + ":activations", node.name + ":z") for i in reader.input]
        context.context().add_function_def(function)
    return rebuilt[name]


def faulty_execute(handle, device, op, inputs, attrs, count):
    name = tf.compat.as_str(op)
    results = execute(handle, device, with_fault(name) if name.startswith("__inference") else op, inputs, attrs, count)
    return [results[0] * FACTOR] if name == OP and device.endswith("CPU:1") else results


pywrap_tfe.TFE_Py_Execute = faulty_execute
"""
# The fourth call of the training function is struck, and every fifth run of the op alone.
FLAKY_KERNEL = (
    FAULTY_KERNEL
    + """
import itertools
steps, runs, always_faulty = itertools.count(), itertools.count(1), faulty_execute


def flaky_execute(handle, device, op, *rest):
    name = tf.compat.as_str(op)
    is_struck = next(steps) == 3 if "_whynan_" in name[1:] else name == OP and next(runs) % 5 == 0
    return (always_faulty if is_struck else execute)(handle, device, op, *rest)


pywrap_tfe.TFE_Py_Execute = flaky_execute
"""
)


@pytest.fixture(params=["tf", pytest.param("tf23", marks=pytest.mark.old)])
def tf_job(request, tmp_path, warm_python):
    python = environment_python(request.param)
    is_warm = request.param == "tf" and warm_python is not None
    job = Job(tmp_path, lambda: warm_python(python, ("tensorflow", "keras")) if is_warm else [python], PRELUDE)
    job.real_python, job.is_old = python, request.param == "tf23"
    return job
