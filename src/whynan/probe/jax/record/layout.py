"""Which of a function's arguments are weights and batch, and which of its results are the loss and the new weights."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...core.trace.graph import Role
from ..base import internals
from .flow import Flow, Flows

_RUNNING_STATISTIC = re.compile(r"(stats?|running|ema)\b.*(mean|var)")


class Arguments:
    """Arrays are what a step is traced on. Everything else is taken as it is, static or not."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        self._leaves, self._tree = jax.tree_util.tree_flatten((args, kwargs))
        self._places = [at for at, leaf in enumerate(self._leaves) if isinstance(leaf, (jax.Array, np.ndarray))]
        self.arrays = [self._leaves[at] for at in self._places]

    @property
    def on_devices(self) -> list[Any]:
        return [each for each in self.arrays if isinstance(each, jax.Array)]

    def whole(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = self._tree.unflatten(self._leaves)
        return args, kwargs

    def put(self, at: int, array: Any) -> None:
        self.arrays[at] = self._leaves[self._places[at]] = array

    @property
    def signature(self) -> Any:
        return self._tree, *(
            (leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else type(leaf) if type(leaf) in (int, float) else leaf
            for leaf in self._leaves
        )

    def passed_to(self, function: Any, arrays: Sequence[Any]) -> Any:
        leaves = list(self._leaves)
        for at, array in zip(self._places, arrays):
            leaves[at] = array
        args, kwargs = self._tree.unflatten(leaves)
        return function(*args, **kwargs)

    def trace(self, function: Any) -> tuple[Any, Any]:
        """The jaxpr, and the shapes of its results."""
        traced: tuple[Any, Any] = jax.make_jaxpr(lambda *arrays: self.passed_to(function, arrays), return_shape=True)(
            *self.arrays
        )
        return traced

    def paths(self) -> list[tuple[str, ...]]:
        paths = _paths_in(self._tree.unflatten(self._leaves))
        return [paths[at][1:] for at in self._places]


class _Leaf(NamedTuple):
    at: int
    path: tuple[str, ...]
    kind: Any


class Layout:
    def __init__(self, closed: Any, shapes: Any, arguments: Arguments) -> None:
        flows = Flows(closed)
        inputs = [_Leaf(at, path, _kind(a)) for at, (path, a) in enumerate(zip(arguments.paths(), closed.in_avals))]
        outputs = [_Leaf(at, path, _kind(a)) for at, (path, a) in enumerate(zip(_paths_in(shapes), closed.out_avals))]
        floats = [each for each in outputs if jnp.issubdtype(each.kind[1], jnp.floating)]
        moved = {each.at for each in floats if flows.results[each.at].from_gradients}
        # By the position of a result: that of the argument which it takes the place of in the next call.
        self.successors = _pair(inputs, floats, flows.results) if moved else {}
        updated = {
            at: source for at, source in self.successors.items() if at in moved and source in flows.results[at].carried
        }
        self.new_weights = [at for at, source in updated.items() if source in flows.read]
        self.gradients: list[int] = []
        self.weights = [updated[at] for at in self.new_weights]
        if not self.new_weights:
            self.successors = {}
            self._find_gradients(
                [each for each in floats if each.at in moved], [each for each in inputs if each.at in flows.read]
            )
        self.weight_shapes = tuple(inputs[at].kind[0] for at in self.weights)
        self.tests_gradients = bool(self.new_weights) and internals.has_finiteness_test(closed)
        self.names = [".".join(each.path) for each in inputs]
        self.roles = [Role.BATCH if each.kind[0] else Role.CONSTANT for each in inputs]
        for at, source in self.successors.items():
            self.roles[source] = Role.SLOT if at in moved else Role.BUFFER
        for source in self.weights:
            self.roles[source] = Role.WEIGHT
        self.statistics = [
            at for at, source in self.successors.items() if _RUNNING_STATISTIC.search(self.names[source])
        ]
        others = [
            each for each in floats if each.at not in (*self.successors, *self.gradients) and len(each.kind[0]) <= 1
        ]
        self.loss = _loss_among(others, flows.results)

    @property
    def trains(self) -> bool:
        """An evaluation or an initialisation returns nothing of a weight's shape that gradients went into."""
        return bool(self.weights)

    def _find_gradients(self, results: list[_Leaf], read: list[_Leaf]) -> None:
        for result in results:
            source = next((each for each in read if each.kind == result.kind and each.at not in self.weights), None)
            if source is not None:
                self.gradients.append(result.at)
                self.weights.append(source.at)


def _kind(aval: Any) -> tuple[tuple[int, ...], Any]:
    return tuple(aval.shape), aval.dtype


def _paths_in(tree: Any) -> list[tuple[str, ...]]:
    paths = (path for path, _ in jax.tree_util.tree_flatten_with_path(tree)[0])
    return [tuple(str(key).strip(".[]'") for key in path) for path in paths]


def _pair(inputs: list[_Leaf], outputs: list[_Leaf], flows: list[Flow]) -> dict[int, int]:
    """A new weight carries its optimizer's slots too, so results that carry the least choose first."""
    alike: dict[Any, list[_Leaf]] = {}
    for each in inputs:
        alike.setdefault(each.kind, []).append(each)
    offers = []
    for output in outputs:
        carried = flows[output.at].carried
        for source in alike.get(output.kind, ()):
            shared = _shared_ending(source.path, output.path)
            if source.at in carried or len(shared) > 1 or (shared and not shared[0].isdigit()):
                offers.append((source.at not in carried, -len(shared), len(carried), output.at, source.at))
    pairs: dict[int, int] = {}
    taken = set()
    for *_, at, source_at in sorted(offers):
        if at not in pairs and source_at not in taken:
            pairs[at] = source_at
            taken.add(source_at)
    return pairs


def _shared_ending(one: tuple[str, ...], other: tuple[str, ...]) -> tuple[str, ...]:
    length = next((at for at, (a, b) in enumerate(zip(one[::-1], other[::-1])) if a != b), min(len(one), len(other)))
    return one[len(one) - length :]


def _loss_among(results: list[_Leaf], flows: list[Flow]) -> int | None:
    """One named so; or else the first that the differentiated function made, a scalar before a vector."""
    named = [each for each in results if each.path and "loss" in each.path[-1].lower()]
    plain = [each for each in results if not flows[each.at].from_gradients]
    # A vector has one loss for each device or each turn of a scan, unless it is a prediction.
    made = sorted((each for each in plain if flows[each.at].from_forward_pass), key=lambda each: len(each.kind[0]))
    scalars = [each for each in plain if not each.kind[0]]
    return next(
        (
            each.at
            for each in (*sorted(named, key=lambda each: len(each.path[-1])), *made, *scalars[: len(scalars) == 1])
        ),
        None,
    )
