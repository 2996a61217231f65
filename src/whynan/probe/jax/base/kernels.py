"""Run one primitive on NumPy arrays, and write its parameters as JSON for a capsule."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...core.base.errors import NotRun
from ...core.capsule.archive import ITEM_BYTES, CapsuleError
from ...oplist.base.nodes import Node, Place
from . import devices, internals

_KINDS = {
    "rem": "remainder", "erf_inv": "erfinv", "add_any": "add", "top_k": "topk", "lu": "linalg_lu", "svd": "linalg_svd",
    "cholesky": "linalg_cholesky", "eigh": "linalg_eigh", "qr": "linalg_qr", "custom_linear_solve": "linalg_solve",
}  # fmt: skip
_LISTED_NAMES = """
abs acos acosh add and argmax argmin asin asinh atan atan2 atanh broadcast_in_dim ceil clamp concatenate
conv_general_dilated convert_element_type cos cosh cumsum digamma div dot_general dynamic_slice dynamic_update_slice eq
erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow iota is_finite le lgamma log log1p logistic lt max min mul ne
neg not or pad pow reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_window_max
reduce_window_sum rem reshape rev round rsqrt select_n sign sin sinh slice split sqrt square squeeze sub tan tanh
transpose
"""
# The primitives that a capsule may run.
LISTED = frozenset(_LISTED_NAMES.split())
_ALIASES = {"add_any": "add"}


def to_data(value: Any) -> Any:
    """Random keys stay JAX's own."""
    is_plain = isinstance(value, (jax.Array, np.ndarray, np.generic)) and not jnp.issubdtype(
        value.dtype, jax.dtypes.extended
    )
    return np.asarray(value) if is_plain else value


def _compute(
    primitive: Any, params: dict[str, Any], inputs: list[Any], device: str, swaps: Mapping[str, str]
) -> list[Any]:
    if swaps and primitive.name == "bitcast_convert_type":
        raise NotRun("a bitcast depends on its exact dtype")
    params = {
        k: np.dtype(swaps[v.name]) if isinstance(v, np.dtype) and v.name in swaps else v for k, v in params.items()
    }
    dtypes = [
        *(each.dtype for each in inputs if isinstance(each, np.ndarray)),
        *(v for v in params.values() if isinstance(v, np.dtype)),
    ]
    is_wide = any(dtype.name in ("float64", "int64", "uint64", "complex128") for dtype in dtypes)
    target = devices.named(device)
    try:
        with jax.enable_x64(True) if is_wide else contextlib.nullcontext(), jax.default_device(target), jax.debug_nans(
            False
        ):
            return [to_data(each) for each in internals.bind(primitive, jax.device_put(inputs, target), params)]
    except Exception as error:  # a primitive may raise anything for a dtype that it does not take
        raise NotRun(f"{primitive.name} raised {type(error).__name__}: {error}".splitlines()[0][:200]) from None


def node_for(key: Hashable, primitive: Any, params: dict[str, Any], place: Place, device: str) -> Node:
    # An op runs alone on one device, whatever mesh it was traced for.
    params = {name: None if name.endswith("sharding") else value for name, value in params.items()}
    name, settings = _ALIASES.get(primitive.name, primitive.name), None
    with contextlib.suppress(TypeError):
        settings = {key: _encoded(value) for key, value in params.items()} if name in LISTED else None
    kind = "reciprocal" if name == "integer_pow" and params["y"] < 0 else _KINDS.get(name, name)
    if name == "gather" and params["mode"] is jax.lax.GatherScatterMode.FILL_OR_DROP:
        kind = "gather_or_fill"
    return Node(key, name, kind, partial(_compute, primitive, params), place, device, settings=settings)


def _encoded(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return [_encoded(item) for item in value]
    if isinstance(value, np.dtype) and value.name in ITEM_BYTES:
        return {"constant": value.name}
    if isinstance(value, np.integer):
        return int(value)
    if value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
        return value
    raise TypeError(value)


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decoded, value))
    return jnp.dtype(value["constant"]) if isinstance(value, dict) else value


def params_from(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    params = {key: _decoded(value) for key, value in settings.items()}
    if name == "conv_general_dilated":
        params["dimension_numbers"] = jax.lax.ConvDimensionNumbers(*params["dimension_numbers"])
    return params


def unpack_op(name: str, settings: dict[str, Any], device: str) -> Node:
    primitive = getattr(jax.lax, f"{name}_p", None) if name in LISTED else None
    if primitive is None:
        raise CapsuleError(f"uses {name}, which is not among the ops that a capsule may run here")
    try:
        return node_for(name, primitive, params_from(name, settings), Place(), device)
    except (KeyError, TypeError):
        raise CapsuleError(f"gives {name} impossible parameters") from None
