"""Tell one model from the next. JAX has no object for a model, and a sweep gives one function fresh weights."""

from __future__ import annotations

import math
import weakref
from typing import Any

import jax
import numpy as np

from ..record.call import Call
from . import measure

_MOST_MODELS = 64


class Model:
    """It serves as the stop policy's key, and holds no array."""

    def __init__(self, call: Call, norm: float) -> None:
        self.shapes, self.function = call.layout.weight_shapes, weakref.ref(call.function)
        self.norm = norm
        # Steps in a row that left the norm as it was, and whether bad gradients are known to be why.
        self.stalled, self.is_stuck = 0, False
        self.discards_bad_steps = False
        # A step has been given the very arrays that the last one returned.
        self.is_chained = False
        self.given: Any = None
        self.returned: Any = None
        self._first_sample = self._sample = measure.sample_of(call.weights)
        self._last_move = math.inf

    def has_norm(self, norm: float) -> bool:
        return math.isclose(norm, self.norm, rel_tol=1e-6) or not (math.isfinite(norm) or math.isfinite(self.norm))

    def moves_to(self, call: Call) -> bool:
        """A guess, for weights that change outside the step: an update moves them little, or makes them grow."""
        if self.function() is not call.function:
            return False
        if not math.isfinite(self.norm):
            return not math.isfinite(measure.norm_of(call.weights))
        old, new = self._sample, measure.sample_of(call.weights)
        with np.errstate(all="ignore"):
            before, after, move = (float(np.linalg.norm(each)) for each in (old, new, new - old))
        starts_again = move > 0 and np.array_equal(new, self._first_sample)
        spikes = move > 0.7 * max(before, after) and after < 2 * before and move > 10 * self._last_move
        if starts_again or spikes:
            return False
        self._sample, self._last_move = new, move or self._last_move
        return True


class Models:
    def __init__(self) -> None:
        # The one that stepped last comes last.
        self.known: list[Model] = []

    def training_in(self, call: Call) -> Model:
        model = self._find(call)
        if model is None:
            model = Model(call, measure.norm_of(call.weights))
        model.given = weakref.ref(call.weights[0])
        self.known = [*(each for each in self.known[-_MOST_MODELS:] if each is not model), model]
        return model

    def _find(self, call: Call) -> Model | None:
        weight = call.arguments.arrays[call.layout.weights[0]]
        alike = [model for model in self.known[::-1] if model.shapes == call.layout.weight_shapes]
        for model in alike:
            if model.returned is not None and model.returned() is weight:
                model.is_chained = True
                return model
            if model.given() is weight and model.function() is call.function and not model.is_chained:
                if not math.isfinite(model.norm):
                    model.norm = measure.norm_of(call.weights)
                return model
        if not alike:
            return None
        if alike[0].is_chained:
            return alike[0] if alike[0].has_norm(measure.norm_of(call.weights)) else None
        return alike[0] if alike[0].moves_to(call) else None

    @staticmethod
    def note_result(model: Model, call: Call) -> None:
        if call.layout.new_weights:
            model.returned = weakref.ref(jax.tree_util.tree_leaves(call.result)[call.layout.new_weights[0]])
