"""Spare a DataLoader's work on each sample from being recorded.

Recording a call takes several times as long as indexing a tensor, and a batch takes hundreds of calls. So a fetch is
one entry on the tape. For a finding, a bad batch is fetched again and recorded call by call, and the data set is then
put back as it was. One that could not be, because it holds an iterator or an open file, is recorded all along.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from ...core.replay.object_state import ObjectState
from ..base import global_state, internals
from ..base.arguments import tensors_in
from .calls import size_in_bytes
from .recent_calls import MOST_BYTES
from .tape import ORDERS_APART, Tape

# A fetch that makes no more calls than this is cheap to record.
_FEW_CALLS = 16


class _Source(NamedTuple):
    """The probe must not keep a data set alive, and a collate function may be its method."""

    dataset: weakref.ref[Any]
    collate: weakref.ref[Any]
    generators: Sequence[Any]

    def random_state(self) -> global_state.RandomState:
        state = global_state.random_state_now()
        for generator in self.generators:
            state += global_state.own_generator_state(generator)
        return state


class Fetch:
    """All that it takes to fetch a batch again. As an entry's function, it only hands the batch on."""

    def __init__(self, source: _Source, is_batched: bool, indices: Any) -> None:
        self.source, self.is_batched, self.indices = source, is_batched, indices
        self.grad_enabled, self.autocast = torch.is_grad_enabled(), global_state.autocast_now()
        self.random_state = source.random_state()
        self.where = internals.LOCATOR.here()

    def __call__(self, *batch: Tensor) -> tuple[Tensor, ...]:
        return batch


class Loaders:
    def __init__(self, tape: Tape, guarded: Callable[..., Any], ends_at_a_finding: bool) -> None:
        self._tape, self._guarded, self._ends_at_a_finding = tape, guarded, ends_at_a_finding
        self._unrepeatable: set[tuple[int, int]] = set()
        self._spared: dict[tuple[int, int], _Source] = {}
        # The latest fetch, if it raised, and the id of its error.
        self.failed: tuple[Fetch, int] | None = None

    def fetch(self, original: Callable[[Any, Any], Any], fetcher: Any, indices: Any) -> Any:
        dataset, collate, is_batched = internals.parts_of_fetcher(fetcher)
        tape, key = self._tape, (id(dataset), id(collate))
        source, self.failed = self._spared.get(key), None
        if source is None:
            began_at = tape.next_order()
            batch = original(fetcher, indices)
            if tape.next_order() - began_at > (_FEW_CALLS + 1) * ORDERS_APART and key not in self._unrepeatable:
                self._guarded(self._consider, key, (dataset, collate), batch, began_at)
            return batch
        paused = tape.pause()
        fetch = self._guarded(Fetch, source, is_batched, indices)
        try:
            batch = original(fetcher, indices)
        except Exception as error:
            self.failed = fetch and (fetch, id(error))
            raise
        else:
            if fetch is not None:
                self._guarded(self._record, key, fetch, batch)
            return batch
        finally:
            tape.resume(paused)

    def _consider(self, key: tuple[int, int], owners: tuple[Any, Any], batch: Any, began_at: int) -> None:
        """A fetch that takes part in the graph, or runs a model, is part of the step and stays recorded."""
        calls = (call for call in self._tape.recent_calls.calls() if call.order > began_at)
        if any(call.involves_a_model for call in calls):
            return
        if not self._ends_at_a_finding and state_of(owners).is_partial:
            self._unrepeatable.add(key)
            return
        with internals.no_function_modes(), contextlib.suppress(TypeError):  # a list cannot be held weakly
            if not any(tensor.requires_grad for tensor in tensors_in(batch)):
                dataset, collate = (weakref.ref(owner, partial(self._spared.pop, key)) for owner in owners)
                self._spared[key] = _Source(dataset, collate, global_state.generators_near(owners))

    def _record(self, key: tuple[int, int], fetch: Fetch, batch: Any) -> None:
        with internals.no_function_modes():
            tensors = plain_tensors_in(batch)
            if any(tensor.requires_grad for tensor in tensors):
                self._spared.pop(key, None)
            elif tensors and 2 * sum(map(size_in_bytes, tensors)) <= MOST_BYTES:
                # Copies, since the script may go on to change the batch in place.
                self._tape.record_source(fetch, "DataLoader", fetch.where, [t.clone() for t in tensors], tensors)


def state_of(owners: Sequence[Any]) -> ObjectState:
    return ObjectState(owners, enters_libraries=True)


def plain_tensors_in(batch: Any) -> list[Tensor]:
    return [t for t in tensors_in(batch) if type(t) is Tensor and t.layout is torch.strided and not t.is_nested]
