"""JAX's private API, and the layout of its jaxprs. Beside the patch points in `hooks`, only this file names any."""

from __future__ import annotations

import os
from collections.abc import Sequence
from types import CodeType
from typing import Any

import jax
import numpy as np
from jax._src import core

from ...core.base.locations import Locator

LOCATOR = Locator(os.path.dirname(jax.__file__), generated_code=(f"-packages{os.sep}keras{os.sep}",))
Literal = core.Literal
is_outside_any_trace = core.trace_state_clean
# Each calls one jaxpr on its own operands.
CALLS = ("jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint", "custom_jvp_call",
         "custom_vjp_call")  # fmt: skip
_DIFFERENTIATOR = os.path.join("interpreters", "ad.py")
OUTSIDE, PRIMAL, BACKWARD = "outside", "primal", "backward"


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """The jaxpr and its constants."""
    return (jaxpr.jaxpr, jaxpr.consts) if hasattr(jaxpr, "consts") else (jaxpr, ())


def body_of(eqn: Any) -> Any:
    """Of a call, a scan or a shard_map."""
    return next(eqn.params[name] for name in ("jaxpr", "call_jaxpr", "fun_jaxpr") if name in eqn.params)


def scan_sizes(eqn: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after them are its carry."""
    if "num_consts" in eqn.params:  # before 0.11
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carry, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carry)


def scope_of(eqn: Any) -> str:
    """The outermost differentiation decides: a derivative that is part of the loss is primal."""
    transforms = (each.name for each in eqn.source_info.name_stack.stack if type(each).__name__ == "Transform")
    return next(({"jvp": PRIMAL, "transpose": BACKWARD}[t] for t in transforms if t in ("jvp", "transpose")), OUTSIDE)


def names_around(eqn: Any) -> list[str]:
    return [each.name for each in eqn.source_info.name_stack.stack if type(each).__name__ == "Scope"]


def frames_of(eqn: Any) -> list[tuple[CodeType, int]]:
    """Innermost first. An op and its derivatives agree from the frame that began to differentiate it outward."""
    traceback = eqn.source_info.traceback
    frames = list(zip(*traceback.raw_frames())) if traceback else []
    rules = (at for at, (code, _) in enumerate(frames) if code.co_filename.endswith(_DIFFERENTIATOR))
    start = next((at + 1 for at in rules if frames[at][0].co_name == "process_primitive"), 0)
    return frames[start:]


def is_finiteness_test(eqn: Any) -> bool:
    name = eqn.primitive.name
    return name == "is_finite" or (name == "ne" and eqn.invars[0] is eqn.invars[1])


def has_finiteness_test(closed: Any) -> bool:
    """Outside what is differentiated."""
    outside = [eqn for eqn in opened(closed)[0].eqns if scope_of(eqn) == OUTSIDE]
    inner = (jaxpr for eqn in outside for jaxpr in core.jaxprs_in_params(eqn.params))
    return any(map(is_finiteness_test, outside)) or any(map(has_finiteness_test, inner))


def donated_in(closed: Any) -> list[int]:
    """The positions of the arguments that the traced call of a compiled function consumes."""
    jaxpr = opened(closed)[0]
    pairs = (pair for eqn in jaxpr.eqns for pair in zip(eqn.invars, eqn.params.get("donated_invars", ())))
    donated = {id(variable) for variable, is_donated in pairs if is_donated}
    return [at for at, variable in enumerate(jaxpr.invars) if id(variable) in donated]


def overwrite(array: Any, values: Any) -> bool:
    """Points the array at other buffers, as JAX does for its own mutable references. Other users keep the old ones."""
    try:
        with jax.transfer_guard("allow"):
            values = np.asarray(values).astype(array.dtype)
            new = jax.device_put(values, array.sharding) if array.committed else jax.numpy.array(values)
        # With the array's own type, which may be weak.
        array._replace_with(type(new)(array.aval, new.sharding, new._arrays, array.committed))
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False
    return True


def bind(primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    prepared = primitive.get_bind_params(params)
    functions, params = prepared if isinstance(prepared, tuple) else ((), prepared)
    results = primitive.bind(*functions, *operands, **params)
    return list(results) if primitive.multiple_results else [results]


def evaluate(closed: Any, operands: Sequence[Any], further: Sequence[Any]) -> list[Any]:
    """The jaxpr's results, then the values of the `further` variables."""
    jaxpr, constants = opened(closed)
    debug_info = jaxpr.debug_info._replace(result_paths=None)
    return list(
        core.eval_jaxpr(jaxpr.replace(outvars=[*jaxpr.outvars, *further], debug_info=debug_info), constants, *operands)
    )
