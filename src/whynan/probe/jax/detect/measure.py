"""A step's numbers, from one small compiled function of its results. The step itself stays as it was compiled."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...oplist.base import arrays
from ..record.call import Call, is_deleted

_SAMPLE_SIZE = 64


class Numbers(NamedTuple):
    loss: float | None
    gradient_norm: float | None
    # After the update, if the step makes one.
    weight_norm: float
    statistics_are_finite: bool

    @property
    def are_sound(self) -> bool:
        return math.isfinite((self.loss or 0) + (self.gradient_norm or 0) + self.weight_norm)


def _reduce(losses: Sequence[Any], groups: Sequence[Sequence[Any]]) -> Any:
    def wide(values: Any) -> Any:
        return values.astype(jnp.promote_types(values.dtype, jnp.float32))

    squares = (sum((jnp.sum(jnp.square(wide(each))) for each in group), jnp.zeros(())) for group in groups)
    return jnp.stack([sum((jnp.mean(wide(each)) for each in losses), jnp.zeros(())), *squares])


_compiled_reduce = jax.jit(_reduce)
_compiled_test = jax.jit(lambda values: jnp.isfinite(values).all())
_compiled_sample = jax.jit(lambda values: jnp.real(values.ravel()[:_SAMPLE_SIZE]).astype(jnp.float32))


class Measurement:
    """Dispatched at once, and waited for only by `read`. It keeps none of the step's arrays alive."""

    def __init__(self, call: Call) -> None:
        layout, results = call.layout, jax.tree_util.tree_leaves(call.result)
        weights = [results[at] for at in layout.new_weights]
        if not weights:  # those that were donated show in the next step's loss
            weights = [each for each in call.weights if not is_deleted(each)]
        losses = [] if layout.loss is None else [results[layout.loss]]
        groups = [[results[at] for at in layout.gradients], weights, [results[at] for at in layout.statistics]]
        self._has_loss, self._groups = bool(losses), [list(map(weakref.ref, group)) for group in groups]
        self._numbers: Numbers | None = None
        with jax.debug_nans(False), jax.transfer_guard("allow"):
            self._vector = _compiled_reduce(losses, groups)
        self.devices = list(self._vector.sharding.addressable_devices)

    def read(self) -> Numbers:
        if self._numbers is None:
            with jax.transfer_guard("allow"):
                loss, *squares = np.asarray(self._vector).tolist()
                gradients, weights, statistics = (
                    _root(square, (each() for each in group)) for square, group in zip(squares, self._groups)
                )
            loss, gradient_norm = loss if self._has_loss else None, gradients if self._groups[0] else None
            self._numbers = Numbers(loss, gradient_norm, weights, math.isfinite(statistics))
        return self._numbers


def norm_of(weights: list[Any]) -> float:
    with jax.debug_nans(False), jax.transfer_guard("allow"):
        return _root(float(np.asarray(_compiled_reduce([], [weights]))[1]), weights)


def sample_of(weights: list[Any]) -> Any:
    """A few values of the largest."""
    with jax.debug_nans(False), jax.transfer_guard("allow"):
        return np.array(_compiled_sample(_parts_of(max(weights, key=lambda each: each.size))[0]))


def is_finite(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return arrays.is_finite(array)
    with jax.debug_nans(False), jax.transfer_guard("allow"):
        return all(map(_compiled_test, _parts_of(array)))


def _parts_of(array: Any) -> list[Any]:
    """This process's own, so that no other has to take part."""
    is_split = isinstance(array, jax.Array) and len(array.sharding.device_set) > 1
    return [shard.data for shard in array.addressable_shards] if is_split else [array]


def _root(square: float, group: Iterable[Any]) -> float:
    """The squares of finite values can overflow."""
    if square != math.inf:
        return math.sqrt(square)
    left = [each for each in group if each is not None and not is_deleted(each)]
    if not left or not all(map(is_finite, left)):
        return math.nan
    return min(arrays.norm(np.asarray(part) for each in left for part in _parts_of(each)), 1e300)
