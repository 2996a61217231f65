"""A step's numbers, from one small compiled function of its results. The step itself stays as it was compiled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core.oplist import arrays
from .step import Call


class Numbers(NamedTuple):
    loss: float | None
    gradient_norm: float | None
    # After the update, if the step makes one.
    weight_norm: float
    statistics_are_finite: bool


def _reduce(losses: Sequence[Any], groups: Sequence[Sequence[Any]]) -> Any:
    def wide(values: Any) -> Any:
        return values.astype(jnp.promote_types(values.dtype, jnp.float32))

    squares = (sum((jnp.sum(jnp.square(wide(each))) for each in group), jnp.zeros(())) for group in groups)
    return jnp.stack([sum((jnp.mean(wide(each)) for each in losses), jnp.zeros(())), *squares])


_compiled_reduce = jax.jit(_reduce)


class Measurement:
    """Dispatched at once, and waited for only by `read`."""

    def __init__(self, call: Call) -> None:
        layout, results = call.layout, jax.tree_util.tree_leaves(call.result)
        weights = [results[at] for at in layout.new_weights] or [call.arguments.arrays[at] for at in layout.weights]
        self._losses = [] if layout.loss is None else [results[layout.loss]]
        self._groups = [[results[at] for at in layout.gradients], weights, [results[at] for at in layout.statistics]]
        with jax.debug_nans(False), jax.transfer_guard("allow"):
            self._vector = _compiled_reduce(self._losses, self._groups)

    def read(self) -> Numbers:
        with jax.transfer_guard("allow"):
            loss, *squares = np.asarray(self._vector).tolist()
            gradients, weights, statistics = (
                math.sqrt(square) if math.isfinite(square) else _careful_norm(group)
                for square, group in zip(squares, self._groups)
            )
        return Numbers(
            loss if self._losses else None, gradients if self._groups[0] else None, weights, math.isfinite(statistics)
        )


def _careful_norm(group: Sequence[Any]) -> float:
    """The squares of finite values can overflow."""
    parts = [np.asarray(shard.data) for each in group for shard in jnp.asarray(each).addressable_shards]
    return min(arrays.norm(parts), 1e300) if all(map(arrays.is_finite, parts)) else math.nan
