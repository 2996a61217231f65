"""Follow what the script saves and loads, so that weights that are not finite never replace a good checkpoint."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...core.session import Session
from ..base import internals, measure
from ..record.optimizers import Optimizers, weights_of
from ..replay import sharding
from .trained_models import Models

_DEEPEST = 6
_MOST_ITEMS = 100_000


class Checkpoints:
    def __init__(self, session: Session, models: Models, optimizers: Optimizers) -> None:
        self._session, self._models, self._optimizers = session, models, optimizers
        # The last file read, until a module takes weights.
        self._read_from: list[Any] = []
        self._loaded: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def file_read(self, source: Any) -> None:
        self._read_from = [source if isinstance(source, (str, bytes)) or hasattr(source, "__fspath__") else None]

    def module_loaded(self, module: nn.Module) -> None:
        if self._read_from:
            self._loaded[id(module)] = module
            self._session.stopping.old_checkpoints.note(self._read_from[0], is_good=True)

    def step_taken(self) -> None:
        self._read_from = []

    def before_save(self, content: Any, target: Any, by_hand: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Returns what it saves that is shaped like a weight, and the trained weights. May raise the stop."""
        stopping = self._session.stopping
        if not self._session.steps:
            return [], []
        roots = self._models.trained()
        weights = [*by_hand, *(w for each in self._optimizers.in_use() for w in weights_of(each))]
        weights += [weight for root in roots for weight in root.parameters()]
        if isinstance(content, internals.STORAGES):  # as `pickle` has each tensor saved
            is_overwriting = stopping.guards_saves and stopping.old_checkpoints.kept
            saved = [w for w in weights if internals.is_storage_of(content, w)] if is_overwriting else []
        else:
            # A copy, on another device or in another dtype, has the weight's shape too. A gathered shard has not.
            shapes = {weight.shape for weight in weights if not nn.parameter.is_lazy(weight)}
            is_split = any(sharding.splits_weights(root) for root in roots)
            saved = [tensor for tensor in _tensors_in(content) if is_split or tensor.shape in shapes]
        if stopping.guards_saves and any(map(self._is_bad, saved)):
            trained = set(map(id, weights))
            if any(id(weight) in trained for module in list(self._loaded.values()) for weight in module.parameters()):
                stopping.checkpointed()
            stopping.before_bad_save(target)
        elif saved and stopping.weights_finite:
            stopping.checkpointed(target)
        elif saved:
            stopping.old_checkpoints.note(target, is_good=True)
        return saved, weights

    def _is_bad(self, tensor: Tensor) -> bool:
        """Once the weights are back, an infinity is a mask."""
        return measure.has_nan(tensor) if self._session.stopping.weights_finite else not measure.is_finite(tensor)


def _tensors_in(content: Any) -> Iterator[Tensor]:
    unvisited = [(content, _DEEPEST)]
    seen: set[int] = set()
    while unvisited and len(seen) < _MOST_ITEMS:
        value, depth = unvisited.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            if not nn.parameter.is_lazy(value) and not value.is_nested and value.is_floating_point():
                yield value
        elif depth:
            unvisited += [(part, depth - 1) for part in _parts_of(value)]


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, nn.Module):
        return list(value.parameters())
    if isinstance(value, dict):
        return list(dict.values(value))
    if isinstance(value, (list, tuple)):
        return list(value[:_MOST_ITEMS])
    is_record = not isinstance(value, (type, Mapping, torch.optim.Optimizer)) and type(value).__dictoffset__
    return list(vars(value).values()) if is_record else []
