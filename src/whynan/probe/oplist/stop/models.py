"""The models that a process trains, and what the stop policy hears of them between updates."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, Callable

from ...core.session import Session
from ...core.stop.old_checkpoints import path_of

_MOST_EARLY_CHECKPOINTS = 8


class Tensors(weakref.WeakValueDictionary):  # type: ignore[type-arg]
    """By id, since tensors compare element by element."""

    def add(self, tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            if id(tensor) not in self:
                self[id(tensor)] = tensor


class Model:
    """Weights that are trained together. It keeps none of them alive."""

    def __init__(self) -> None:
        self.weights = Tensors()
        # What else training writes, where the adapter has to learn that by watching.
        self.companions = Tensors()
        self.last_step = 0
        self._norm: float | None = None

    def has_moved(self, norm: float) -> bool:
        """Since the last call."""
        earlier, self._norm = self._norm, norm
        return norm != earlier


class Models:
    def __init__(self, session: Session, is_finite: Callable[[Model], bool]) -> None:
        self._session, self._is_finite = session, is_finite
        self._models: list[Model] = []
        self._clock = self._newest_began = 0
        # Saved or loaded before their model's first step.
        self._early: deque[tuple[Callable[[Model], bool], Any]] = deque(maxlen=_MOST_EARLY_CHECKPOINTS)

    @property
    def current(self) -> list[Model]:
        """A GAN's two halves take turns. A sweep's earlier trial does not step again."""
        return [model for model in self._models if model.last_step >= self._newest_began and model.weights]

    def stepping(self, weights: Sequence[Any], model: Model | None = None) -> Model:
        """A model that has layers unfrozen is still the same one."""
        ids = [id(weight) for weight in weights]
        model = model or next((each for each in self._models[::-1] if any(i in each.weights for i in ids)), None)
        is_new, model = model is None, model or Model()
        self._clock += 1
        model.last_step = self._clock
        model.weights.add(weights)
        if is_new:
            self._meet(model)
        return model

    def _meet(self, model: Model) -> None:
        stopping = self._session.stopping
        self._models = [*(each for each in self._models if each.weights), model]
        self._newest_began = self._clock
        stopping.rescue.forget()
        stopping.measured(model, True)
        for holds, target in self._early:
            if holds(model):
                stopping.checkpointed(target)

    @property
    def are_suspect(self) -> bool:
        return self._session.finding is not None or self._session.stopping.guards_saves

    def are_finite(self) -> bool:
        return all(map(self._is_finite, self.current))

    def measure(self) -> None:
        """The script may have put good weights back."""
        for model in self.current if self.are_suspect else ():
            is_finite = self._is_finite(model)
            if model.weights:  # measuring may show that they are gone
                self._session.stopping.measured(model, is_finite)

    def checkpointed(self, holds: Callable[[Model], bool], target: Any) -> None:
        """Finite weights were saved or loaded. `holds` says whether they are those of a model."""
        if any(map(holds, self.current)):
            self._session.stopping.checkpointed(target)
        else:
            self._early.append((holds, path_of(target)))
