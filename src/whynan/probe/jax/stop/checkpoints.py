"""Find the weights in what a script saves or loads, whichever library writes the file."""

from __future__ import annotations

import gc
import math
from collections import Counter, deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...core.session import Session
from ...core.stop.old_checkpoints import path_of
from ..detect import measure
from ..detect.models import Model, Models
from ..record.call import is_deleted

_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})
_CODE = (type, ModuleType, FunctionType, MethodType, jax.core.Tracer)
_MOST_OBJECTS, _MOST_MEMBERS, _MOST_LOADS = 50_000, 5000, 1000


class Checkpoints:
    def __init__(self, session: Session, models: Models) -> None:
        self._session, self._models = session, models
        # The file that an array of each shape was last read from.
        self._loaded: dict[tuple[int, ...], str | None] = {}

    def loaded(self, content: Any, source: Any) -> None:
        shapes = {each.shape for each in _floats_in(content)}
        if shapes and len(self._loaded) < _MOST_LOADS:
            self._loaded.update(dict.fromkeys(shapes, path_of(source)))

    def first_step_taken(self, model: Model) -> None:
        largest = max(model.shapes, key=math.prod)
        if largest in self._loaded:
            self._session.stopping.checkpointed(self._loaded.pop(largest))

    def weights_in(self, content: Any) -> list[Any]:
        """Known by their shapes, as they may be copies. A loss or a metric can have the shape of a small weight."""
        shapes: set[tuple[int, ...]] = set()
        for model in self._models.known:
            largest = max(model.shapes, key=math.prod)
            telling = {shape for shape in model.shapes if len(shape) > 1 or (shape and shape == largest)}
            shapes |= telling | {shape[1:] for shape in telling if len(shape) > 2}  # one of `pmap`'s replicas
        arrays = list(_floats_in(content)) if shapes else []
        if not any(each.shape in shapes for each in arrays):
            return []
        shapes.update(shape for model in self._models.known for shape in model.shapes if shape)
        return [each for each in arrays if each.shape in shapes]

    def are_results_of_a_sweep(self, weights: list[Any]) -> bool:
        """Beside those that are not finite, they hold an earlier trial's good ones."""
        good = Counter(each.shape for each in weights if measure.is_finite(each))
        needed = Counter(shape for shape in self._models.known[-1].shapes if shape)
        alike = sum(model.shapes == self._models.known[-1].shapes for model in self._models.known)
        return not needed - good if alike > 1 else any(shape not in needed for shape in good)


def _floats_in(content: Any) -> Iterator[Any]:
    """Without running any of the script's code."""
    unvisited = deque([content])
    seen: set[int] = set()
    while unvisited and len(seen) < _MOST_OBJECTS:
        value = unvisited.popleft()
        if id(value) in seen or issubclass(type(value), _CODE):
            continue
        seen.add(id(value))
        if issubclass(type(value), (np.ndarray, jax.Array)):
            if jnp.issubdtype(value.dtype, jnp.inexact):
                yield from () if is_deleted(value) else (value,)
            elif value.dtype == object:  # as `np.save` wraps a dict
                unvisited += value.ravel()[:_MOST_MEMBERS].tolist()
        else:
            members = value[:_MOST_MEMBERS] if type(value) in (list, tuple) else gc.get_referents(value)
            unvisited += [each for each in members[:_MOST_MEMBERS] if type(each) not in _ATOMS]
