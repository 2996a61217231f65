"""Follow each batch of a DataLoader from its indices to the script, through workers and their prefetching."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from ...core.base.errors import NotRun
from ...core.base.locations import Site
from ...core.data import fields, names
from ...core.data.left_out import Substitutes
from ...core.data.sources import DataSource, weakly
from ...core.replay.muting import muted
from ..base import global_state, loader_internals
from .batch_marks import BatchMarks
from .dataloader import state_of


class LoaderPass(DataSource):
    def __init__(self, loading: Any, stop_watching: Callable[[], None]) -> None:
        super().__init__(weakly(loading, loader_internals.DATASET))
        self._collate, self._stop_watching = weakly(loading, loader_internals.COLLATE), stop_watching
        self.is_stream, self.is_batched, self.workers, self._worker_init = loader_internals.layout_of(loading)
        self.substitutes = Substitutes(self)
        # By task: the indices that have been drawn and not yet delivered.
        self.drawn: dict[int, Sequence[Any]] = {}
        self.is_on_host = True

    def collate(self, records: list[Any]) -> Any:
        return self._collate()(records if self.is_batched else records[0])

    def owners(self) -> Any:
        return super().owners(), self._collate()

    def collate_site(self) -> Site | None:
        collate = self._collate()
        code = getattr(collate, "__code__", None) or getattr(type(collate).__call__, "__code__", None)
        return code and Site(os.path.abspath(code.co_filename), code.co_firstlineno, code.co_name)

    def can_fork(self) -> bool:
        return self.is_on_host

    def enter_child(self) -> None:
        self._stop_watching()
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        if self.workers:
            loader_internals.pose_as_only_worker(self.dataset)
            if self._worker_init is not None:
                self._worker_init(0)

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        owners = self.dataset, self._collate()
        state = state_of(owners)
        if state.is_partial or self.is_stream:
            raise NotRun("the data set holds an iterator or an open file, which could not be put back")
        before = global_state.random_state_now()
        before += [
            part for each in global_state.generators_near(owners) for part in global_state.own_generator_state(each)
        ]
        try:
            with state.preserved(), muted():
                yield
        finally:
            global_state.set_random_state(before)


class Deliveries:
    def __init__(self, marks: BatchMarks, stop_watching: Callable[[], None]) -> None:
        self._marks, self._stop_watching = marks, stop_watching
        self._passes: weakref.WeakKeyDictionary[Any, LoaderPass] = weakref.WeakKeyDictionary()

    def _pass_of(self, loading: Any) -> LoaderPass:
        source = self._passes.get(loading)
        if source is None:
            source = self._passes[loading] = LoaderPass(loading, self._stop_watching)
        return source

    def drawn(self, loading: Any, indices: Any) -> tuple[Any]:
        """What to load in their place."""
        source, task = self._pass_of(loading), loader_internals.next_task(loading)
        if not task:
            source.drawn.clear()
        is_listed = isinstance(indices, (list, tuple)) or (fields.is_array(indices) and len(indices.shape) == 1)
        if is_listed != source.is_batched:  # the data set makes whole batches, or the sampler gives a generator
            return (indices,)
        source.drawn[task] = kept = source.substitutes.of(indices if is_listed else [indices])
        return (kept if is_listed else kept[0],)

    def delivered(self, loading: Any, batch: Any) -> None:
        source, undelivered = self._pass_of(loading), loader_internals.undelivered_tasks(loading)
        done = [source.drawn.pop(task) for task in list(source.drawn) if task not in undelivered]
        if not done:
            return
        parts = fields.fields_of(batch)
        arrays = list(filter(fields.is_array, parts.values()))
        source.is_on_host = not any(isinstance(each, Tensor) and not each.is_cpu for each in arrays)
        self._marks.deliver(source.deliver(done[-1], names.id_columns(parts) if source.is_stream else None), arrays)
