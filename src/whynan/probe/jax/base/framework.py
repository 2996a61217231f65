"""JAX as the shared replay code sees it."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from ...core.replay.templates import CodeTemplates
from ...oplist.base.nodes import Framework
from . import devices, kernels

_SCRIPT = """\
import jax
from jax.lax import ConvDimensionNumbers
from jax.numpy import bfloat16, dtype


def run(device, inputs):
    kind, _, index = device.partition(":")
    result = jax.lax.{name}_p.bind(*jax.device_put(inputs, jax.devices(kind)[int(index or 0)]), **{params!r})
    return np.asarray(result[0] if isinstance(result, (list, tuple)) else result)
"""


def _script_for(name: str, settings: dict[str, Any]) -> str:
    return _SCRIPT.format(name=name, params=kernels.params_from(name, settings))


FRAMEWORK = Framework(
    name="jax",
    templates=CodeTemplates(
        at_least="jnp.maximum({x}, {low})",
        at_most="jnp.minimum({x}, {high})",
        between="jnp.clip({x}, {low}, {high})",
        ridge="({x} + 1e-4 * jnp.diag(jnp.linspace(1, 2, {x}.shape[-1])))",
        finite_mask="jnp.where(mask, -1e9, x)  # -1e4 in float16",
        fill_missing="x = np.nan_to_num(x, nan=0, posinf=0, neginf=0)",
        on_cpu="jax.pure_callback(...)  # with the {op} written in NumPy",
        modules={"jnp": "jax.numpy", "jax": "jax"},
        stable={name: f"jax.nn.{name}" for name in ("softplus", "log_sigmoid", "log_softmax", "logsumexp")},
        part_in={
            "float32": "x.astype(jnp.float32)  # each operand, and the result back",
            "float64": 'x.astype(jnp.float64)  # each operand, after jax.config.update("jax_enable_x64", True)',
        },
        all_in={
            "bfloat16": "jnp.bfloat16  # wherever the step has jnp.float16",
            "float32": "jnp.float32  # wherever the step has a narrower dtype",
            "float64": 'jax.config.update("jax_enable_x64", True)  # with weights and inputs in float64',
        },
    ),
    describe_stack=devices.describe_stack,
    choose_device=devices.choose,
    unpack_op=kernels.unpack_op,
    script_for=_script_for,
    bfloat16=jnp.bfloat16,
)
