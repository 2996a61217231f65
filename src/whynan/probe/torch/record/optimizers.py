"""The script's optimizers, and what is known of their weights."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable

from torch import Tensor
from torch.optim import Optimizer

from ...core.base.errors import NotRun
from ...core.base.locations import Where
from ..base import active_remedies, measure
from .calls import size_in_bytes
from .partial_updates import Touched, follows_gradients
from .recent_calls import RecentCalls

# A model this small keeps a copy of its first weights, from which a lower learning rate can be tried.
_MOST_BYTES_REMEMBERED = 4 << 20


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


@dataclass
class Record:
    reference: weakref.ref[Optimizer]
    weight_norm: float | None = None
    stepped_at: Where | None = None
    made_at: Where = field(default_factory=Where)
    has_unread_state: bool = True
    # A subclass's `step` may call its parent's, which is watched too.
    is_updating: bool = False
    first_weights: dict[int, Tensor] = field(default_factory=dict)
    # While its updates leave some weights or rows alone.
    touched: Touched | None = None
    # Its name for the stop policy, and the count of all optimizers' updates at its latest.
    key: object = field(default_factory=object)
    updated_at: int | None = None
    is_corrupted: bool = False


class Optimizers:
    def __init__(self) -> None:
        # By id. Going through a WeakKeyDictionary at each step would take longer than the checks themselves.
        self._known: dict[int, Record] = {}
        # Weights that were not finite when first seen: a deliberate -inf, or a fault that shows once it is used.
        self.bad_from_start: set[int] = set()
        # Finite weights that seemed uninitialised when first seen, each with the call that had last written it.
        self.garbage_from_start: dict[int, tuple[str, Where] | None] = {}
        # Weights that held nothing but zeros when they were last found sound.
        self.all_zeros: set[int] = set()
        self.any_was_made = False
        self._updates = self._updates_when_newest_began = 0
        self.latest_key: object = None
        self._has_unmeasured = False
        # Of all the optimizers' weights, as last measured.
        self.weight_norm = 0.0
        self.latest_norms: tuple[Sequence[int], Sequence[float]] = (), ()

    def __bool__(self) -> bool:
        return bool(self._known)

    def record_of(self, optimizer: Optimizer) -> Record | None:
        return self._known.get(id(optimizer))

    def add(self, optimizer: Optimizer) -> None:
        key = id(optimizer)
        self._known.setdefault(key, Record(weakref.ref(optimizer, lambda _: self._remove(key))))
        self.any_was_made = self._has_unmeasured = True

    def _remove(self, key: int) -> None:
        self._known.pop(key, None)
        self._sum_norms()

    def _sum_norms(self) -> None:
        total = 0.0
        for known in [*self._known.values()]:
            total = math.hypot(total, known.weight_norm or 0.0)
        self.weight_norm = total

    def _ready(self) -> list[tuple[Any, Record]]:
        """A subclass may fail in its constructor, or not have finished it yet."""
        return [
            (each, known) for known in list(self._known.values()) if hasattr(each := known.reference(), "param_groups")
        ]

    def weights(self) -> list[Tensor]:
        return [weight for each, _ in self._ready() for weight in weights_of(each)]

    def in_use(self) -> list[Optimizer]:
        """Without those of a sweep's earlier trials."""
        began = self._updates_when_newest_began
        return [each for each, known in self._ready() if known.updated_at is None or known.updated_at >= began]

    def note_update(self, record: Record) -> None:
        self._updates += 1
        if record.updated_at is None:
            self._updates_when_newest_began = self._updates
        record.updated_at, self.latest_key = self._updates, record.key

    def corrupted(self) -> list[tuple[Optimizer, Record]]:
        return [(each, known) for each, known in self._ready() if known.is_corrupted]

    def key_of(self, weight: Tensor | None) -> object:
        """That of the optimizer which holds it; else of the one that last stepped, or of any."""
        ready = self._ready()
        owners = (known.key for each, known in ready if any(weight is member for member in weights_of(each)))
        return next(owners, None) or (ready[-1][1].key if len(ready) == 1 else self.latest_key)

    def partly_read(self) -> list[Tensor]:
        optimizers = (each for each, known in self._ready() if known.touched)
        return [weight for each in optimizers for weight in weights_of(each) if weight.requires_grad]

    def meet_new(self, recent_calls: RecentCalls) -> None:
        if not self._has_unmeasured:
            return
        ready = self._ready()
        self._has_unmeasured = len(ready) < len(self._known)
        for optimizer, known in ready:
            if known.weight_norm is None:
                weights = weights_of(optimizer)
                self.bad_from_start.update(map(id, self.measure(optimizer)))
                if self.weight_norm >= measure.GARBAGE_FROM:
                    garbage = filter(measure.looks_unwritten, weights)
                    self.garbage_from_start.update({id(weight): recent_calls.writer_of(weight) for weight in garbage})
                if all(map(_is_plain, weights)) and sum(map(size_in_bytes, weights)) <= _MOST_BYTES_REMEMBERED:
                    known.first_weights = {id(weight): weight.detach().to("cpu", copy=True) for weight in weights}

    def begin_measuring(self, optimizer: Optimizer) -> tuple[measure.Measurement, Callable[[], list[Tensor]]]:
        """As `measure`, in two halves. The second reads."""
        known = self._known[id(optimizer)]
        weights = [w for w in reversed(weights_of(optimizer)) if w.requires_grad and id(w) not in self.bad_from_start]
        measurement = measure.Measurement([], weights)

        def finish() -> list[Tensor]:
            known.weight_norm, bad = self._judge(weights, measurement.result()[1])
            self._sum_norms()
            return bad[::-1]

        return measurement, finish

    def measure(self, optimizer: Optimizer, after_update: bool = False) -> list[Tensor]:
        """Returns the weights that have gone bad."""
        known = self._known[id(optimizer)]
        trained = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
        if not trained:  # ZeRO 3 takes its weights out of the groups between updates
            trained = [weight for weight in optimizer.state if isinstance(weight, Tensor) and weight.requires_grad]
        trained.reverse()  # the last to be updated are still in the processor's cache, and the first are needed next
        is_partial = after_update and [w for w in trained if (gradient := w.grad) is None or gradient.is_sparse]
        known.touched = (known.touched or Touched(optimizer)) if is_partial and follows_gradients(optimizer) else None
        known.weight_norm, bad = self.check(trained, known.touched)
        self._sum_norms()
        bad.reverse()
        return bad

    def check(self, weights: Sequence[Tensor], touched: Touched | None = None) -> tuple[float, list[Tensor]]:
        if self.bad_from_start:
            weights = [weight for weight in weights if id(weight) not in self.bad_from_start]
        return self._judge(weights, touched.norms_of(weights) if touched else measure.read([], weights)[1])

    def _judge(self, weights: Sequence[Tensor], norms: Sequence[float]) -> tuple[float, list[Tensor]]:
        norm, self.latest_norms = math.hypot(*norms), (tuple(map(id, weights)), norms)
        if norm < math.inf:
            if self.all_zeros or 0.0 in norms:
                self.all_zeros.difference_update(map(id, weights))
                self.all_zeros.update([id(weight) for weight, size in zip(weights, norms) if not size])
            return norm, []
        bad = [weight for weight, norm in zip(weights, norms) if not math.isfinite(norm)]
        return measure.total(list(filter(math.isfinite, norms))), bad

    def where_updated(self, weight: Tensor) -> Where | None:
        owners = (known for each, known in self._ready() if any(weight is member for member in weights_of(each)))
        return next((known.stepped_at for known in owners if known.stepped_at is not None), None)

    def measure_all(self) -> None:
        for optimizer, known in self._ready():
            if known.stepped_at is not None:
                self.measure(optimizer)

    def learning_rate(self) -> float | None:
        for known in [*self._known.values()]:
            optimizer = known.reference()
            for rate in active_remedies.rates_of(optimizer) if hasattr(optimizer, "param_groups") else ():
                if isinstance(rate, float):
                    return rate
        return None

    def owner_of(self, leaves: Iterable[Tensor]) -> Optimizer:
        wanted = set(map(id, leaves))
        owners: list[Optimizer] = [each for each, _ in self._ready() if wanted & set(map(id, weights_of(each)))]
        if len(owners) != 1 or not all(isinstance(group.get("lr"), float) for group in owners[0].param_groups):
            raise NotRun("the weights are not updated by one optimizer with a learning rate")
        if "distributed" in type(owners[0]).__module__:
            raise NotRun("the optimizer communicates with other processes")
        return owners[0]

    def first_weights(self, leaves: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
        optimizer = self.owner_of(leaves)
        remembered = self._known[id(optimizer)].first_weights
        if not all(id(weight) in remembered for weight in weights_of(optimizer)):
            raise NotRun("the first weights of a model this large are not kept")
        return [(weight, remembered[id(weight)]) for weight in weights_of(optimizer)]


def _is_plain(weight: Tensor) -> bool:
    return measure.floats_of(weight) is weight
