"""The script's optimizers, and what is known of their weights."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.optim import Optimizer

from ..core.lab import NotRun
from ..core.sites import Where
from . import internals, measure
from .calls import size_in_bytes

# A model this small keeps a copy of its first weights, from which a lower learning rate can be tried.
_MOST_BYTES_REMEMBERED = 4 << 20


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class Optimizers:
    def __init__(self) -> None:
        # Each one's weight norm, or None until it is first measured.
        self._norms: weakref.WeakKeyDictionary[Optimizer, float | None] = weakref.WeakKeyDictionary()
        self._stepped: weakref.WeakKeyDictionary[Optimizer, Where] = weakref.WeakKeyDictionary()
        self._first_weights: weakref.WeakKeyDictionary[Optimizer, dict[int, Tensor]] = weakref.WeakKeyDictionary()
        # Weights that were not finite when first seen: a deliberate -inf, or a fault that shows once it is used.
        self.bad_from_start: set[int] = set()
        self.any_was_made = False

    def __bool__(self) -> bool:
        return bool(self._norms)

    def __contains__(self, optimizer: Optimizer) -> bool:
        return optimizer in self._norms

    def add(self, optimizer: Optimizer) -> None:
        self._norms.setdefault(optimizer, None)
        self.any_was_made = True

    def weights(self) -> list[Tensor]:
        # A subclass may fail in its constructor, or not have finished it yet.
        return [weight for each in self._norms if hasattr(each, "param_groups") for weight in weights_of(each)]

    def meet_new(self) -> None:
        for optimizer in [each for each, norm in self._norms.items() if norm is None and hasattr(each, "param_groups")]:
            weights = weights_of(optimizer)
            self.bad_from_start.update(map(id, self.measure(optimizer)))
            if sum(map(size_in_bytes, weights)) <= _MOST_BYTES_REMEMBERED and all(map(_is_plain, weights)):
                self._first_weights[optimizer] = {
                    id(weight): weight.detach().to("cpu", copy=True) for weight in weights
                }

    def measure(self, optimizer: Optimizer) -> list[Tensor]:
        """Returns the weights that have gone bad."""
        self._norms[optimizer], bad = self.check([weight for weight in weights_of(optimizer) if weight.requires_grad])
        return bad

    def check(self, weights: Sequence[Tensor]) -> tuple[float, list[Tensor]]:
        if self.bad_from_start:
            weights = [weight for weight in weights if id(weight) not in self.bad_from_start]
        _, norms = measure.read([], weights)
        if math.isfinite(sum(norms)):
            return measure.total(norms), []
        bad = [weight for weight, norm in zip(weights, norms) if not math.isfinite(norm)]
        return measure.total(list(filter(math.isfinite, norms))), bad

    def is_first_step(self, optimizer: Optimizer) -> bool:
        first = optimizer not in self._stepped
        if first:
            self._stepped[optimizer] = internals.LOCATOR.locate(internals.frame_of_caller())
        return first

    def where_updated(self, weight: Tensor) -> Where | None:
        owners = (each for each in self._stepped if any(weight is member for member in weights_of(each)))
        return next((self._stepped[owner] for owner in owners), None)

    def measure_all(self) -> None:
        for optimizer in list(self._stepped):
            self.measure(optimizer)

    def weight_norm(self) -> float:
        return measure.total([norm for norm in self._norms.values() if norm])

    def learning_rate(self) -> float | None:
        rates = (group.get("lr") for each in self._norms for group in getattr(each, "param_groups", ()))
        return next((rate for rate in rates if isinstance(rate, float)), None)

    def owner_of(self, leaves: Iterable[Tensor]) -> Optimizer:
        wanted = set(map(id, leaves))
        owners = [each for each in self._norms if wanted & set(map(id, weights_of(each)))]
        if len(owners) != 1 or not all(isinstance(group.get("lr"), float) for group in owners[0].param_groups):
            raise NotRun("the weights are not updated by one optimizer with a learning rate")
        if "distributed" in type(owners[0]).__module__:
            raise NotRun("the optimizer communicates with other processes")
        return owners[0]

    def first_weights(self, leaves: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
        optimizer = self.owner_of(leaves)
        remembered = self._first_weights.get(optimizer, {})
        if not all(id(weight) in remembered for weight in weights_of(optimizer)):
            raise NotRun("the first weights of a model this large are not kept")
        return [(weight, remembered[id(weight)]) for weight in weights_of(optimizer)]


def _is_plain(weight: Tensor) -> bool:
    return measure.floats_of(weight) is weight
