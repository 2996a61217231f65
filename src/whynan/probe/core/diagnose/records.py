"""Prove which records break the step, by running it on other batches that the script's own collate function makes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from ..base.errors import NotRun
from ..data import fields, names
from ..data.reader import REDRAWS, Remote
from ..data.sources import DataSource, Delivery, Record, as_index
from ..replay.changes import OtherBatch
from ..replay.protocols import TakesBatches
from ..trace.failure_kinds import Kind
from ..trace.graph import Role
from .facts import FINITE, NOT_RUN, RECORDS, WITHOUT_SAMPLES, Facts
from .rules.table import decide
from .runner import ExperimentRunner

_MOST_LOADERS = 3
_MOST_FILLERS = 4
_ACTIVITY = "replaying with other records"


def may_be_to_blame(facts: Facts) -> bool:
    given, failure = facts.origin.given if facts.origin else None, facts.failure
    if decide(facts).cause == "data":  # the trace may lead back into the code that made the record
        return True
    if failure is None:
        return given is not None and given.role is Role.BATCH
    is_weighty = failure.uses_weights and failure.kind is not Kind.MASKED
    return (failure.uses_batch and not is_weighty) or facts.outcome(WITHOUT_SAMPLES) == FINITE


@contextlib.contextmanager
def searched(runner: ExperimentRunner) -> Iterator[RecordSearch | None]:
    """Fills in the facts, and gives the search of the loader that is most likely at fault."""
    readers: dict[int, Remote] = {}

    def reader_of(source: DataSource) -> Remote:
        if id(source) not in readers:
            readers[id(source)] = Remote(source)
        return readers[id(source)]

    def load(delivery: Delivery) -> Any:
        return reader_of(delivery.source).ask(runner.recorded.deadline, "batch", delivery.keys)

    try:
        best, trouble = None, None
        with contextlib.suppress(NotRun):
            deliveries = runner.recorded.deliveries(load) if isinstance(runner.recorded, TakesBatches) else []
            for delivery in deliveries[:_MOST_LOADERS]:
                search = RecordSearch(runner, delivery, reader_of(delivery.source))
                best = best or search
                try:
                    if search.run():
                        best, trouble = search, None
                        break
                except NotRun as reason:
                    trouble = trouble or str(reason)
        if trouble:
            runner.record(RECORDS, NOT_RUN, trouble)
        with contextlib.suppress(NotRun):  # the data set may be gone
            yield best
    finally:
        for reader in readers.values():
            reader.close()


class RecordSearch:
    def __init__(self, runner: ExperimentRunner, delivery: Delivery, reader: Remote) -> None:
        self.runner, self.delivery, self.reader = runner, delivery, reader
        self.size = max(map(len, (delivery.ids or {}).values()), default=len(delivery.indices))
        # Records with which the step is sound. Empty if it cannot be replayed on another batch.
        self.filler: list[Any] = []
        # Those that break it whenever they are loaded.
        self.faulty: list[Any] = []
        self._can_repeat_one: bool | None = None

    def ask(self, method: str, *args: Any) -> Any:
        return self.runner.do(
            _ACTIVITY, lambda: self.reader.ask(self.runner.recorded.deadline, method, *args), quiet=True
        )

    def batch_of(self, keys: Sequence[Any], mended: tuple[Any, Any, str] | None = None) -> OtherBatch:
        keys = [*keys, *islice(cycle(self.filler), self.size - len(keys))]
        return OtherBatch(self.delivery, self.ask("batch", keys, mended))

    def fails(self, keys: Sequence[Any], mended: tuple[Any, Any, str] | None = None) -> bool:
        return not self.runner.recorded.attempt(self.batch_of(keys, mended)).finite

    def failing_among(self, keys: Sequence[Any]) -> list[Any] | None:
        """None if they fail together and none does by itself."""
        if not keys or not self.fails(keys):
            return []
        if len(keys) == 1:
            return list(keys) if self._fails_alone(keys[0]) else None
        halves = keys[: len(keys) // 2], keys[len(keys) // 2 :]
        return [key for half in halves for key in self.failing_among(half) or ()] or None

    def _fails_alone(self, key: Any) -> bool:
        """Among copies of itself, where nothing is padded."""
        with contextlib.suppress(NotRun):
            if self._can_repeat_one is None:
                self._can_repeat_one = self.size > 1 and not self.fails(self.filler[:1] * self.size)
            return not self._can_repeat_one or self.fails([key] * self.size)
        origin = self.runner.facts.origin
        maker = (origin.mask or origin.value).producer if origin else None
        came_with_batch = origin is not None and (maker is None or maker.prepares_batch)
        return not came_with_batch or not all(map(fields.is_finite, self.ask("batch", [key] * self.size)))

    def always_failing(self, keys: list[Any], by_loading: bool) -> list[Any]:
        """An augmentation may crop the fault away now and then, or mix in another record's."""
        return self.ask("always_nonfinite", keys) if by_loading else list(filter(self._always_fails, keys))

    def _always_fails(self, key: Any) -> bool:
        if self.ask("is_steady", key):
            return True
        failures = 0
        for _ in range(REDRAWS):
            self.ask("forget", [key])
            failures += self.fails([key])
        return failures >= REDRAWS - 1

    def run(self) -> bool:
        """Whether any record was named."""
        self.runner.announce("looking for the records")
        if self.delivery.source.is_stream:
            return self._name_by_ids()
        keys, facts = self.delivery.keys, self.runner.facts
        try:
            found = self._prove(keys)
        except NotRun:
            if not (found := self._by_place(keys)):
                raise
            self.faulty = [key for key, bad in zip(found, self.ask("nonfinite", found)) if bad]
        found = found or ([] if facts.fails_only_together else self._by_place(keys))
        if found:
            facts.records = self.ask("identify", found, self.other_than(found))
        return bool(found)

    def other_than(self, keys: Sequence[Any]) -> Any:
        return next((key for key in (*self.filler, *self._candidates()) if key not in keys), None)

    def _candidates(self) -> list[Any]:
        """Records that earlier steps took, then any."""
        source, own = self.delivery.source, set(self.delivery.keys)
        batches = list(source.earlier)
        until = next((at for at, batch in enumerate(batches) if batch is self.delivery.indices), len(batches))
        earlier = [as_index(key) for batch in reversed(batches[:until]) for key in batch]
        total = (names.size_of(source.dataset) or 0) * all(type(key) is int for key in own)
        spread = range(0, total, max(1, total // (2 * self.size + _MOST_FILLERS)))
        keys = dict.fromkeys((*earlier[: 2 * self.size + _MOST_FILLERS], *spread))
        others = [key for key in keys if key not in own]
        return [*others[: 2 * self.size + _MOST_FILLERS], *own]

    def find_filler(self, candidates: list[Any]) -> None:
        ranked = sorted(zip(candidates, self.ask("nonfinite", candidates)), key=lambda pair: len(pair[1]))
        keys = [key for key, _ in ranked]
        for filler in (keys[: self.size], *([key] for key in keys[1:_MOST_FILLERS])):
            if filler and not self.fails(list(islice(cycle(filler), self.size))):
                self.filler = filler
                return

    def _prove(self, keys: list[Any]) -> list[Any]:
        facts = self.runner.facts
        self.find_filler(self._candidates())
        if not self.filler:
            return []
        distinct = list(dict.fromkeys(keys))
        suspects = [key for key, bad in zip(distinct, self.ask("nonfinite", distinct)) if bad]
        groups = [*([key] for key in suspects), [key for key in distinct if key not in suspects]]
        results = [self.failing_among(group) for group in (groups if len(suspects) < 8 else [distinct])]
        found = [key for result in results for key in result or ()]
        if not found:
            facts.fails_only_together = bool(None in results and self._can_repeat_one)
            facts.collate_site = self.delivery.source.collate_site()
            return []
        spare = cycle([key for key in self.filler if key not in found] or self.filler)
        without = self.batch_of([next(spare) if key in found else key for key in keys])
        outcome = self.runner.recorded.attempt(without)
        if not outcome.finite:
            return []
        self._note_proof(without, f"{len(found)} of {self.size} records replaced; {outcome.detail}")
        self.faulty = [key for key in found if self.always_failing([key], key in suspects)]
        return found

    def _note_proof(self, without: OtherBatch, detail: str) -> None:
        runner, facts = self.runner, self.runner.facts
        if facts.batch.size != self.size:  # the axis that was taken for the samples' is not
            facts.batch, facts.samples = replace(facts.batch, size=self.size, outliers=[]), None
        elif facts.outcome(WITHOUT_SAMPLES) == FINITE:
            return
        runner.forget(WITHOUT_SAMPLES)
        runner.record(WITHOUT_SAMPLES, FINITE, detail)
        facts.sound_batch = without

    def _places(self) -> list[int]:
        facts = self.runner.facts
        is_proven = facts.outcome(WITHOUT_SAMPLES) == FINITE or (self.size == 1 and facts.failure is None)
        return (facts.samples or []) if is_proven and facts.batch.size == self.size else []

    def _by_place(self, keys: list[Any]) -> list[Any]:
        """For a fault that came of one draw of an augmentation, and so does not come again."""
        places = self._places()
        return list(dict.fromkeys(keys[at] for at in places)) if places and self.ask("keeps_order", keys) else []

    def _name_by_ids(self) -> bool:
        ids = self.delivery.ids
        if not ids:
            raise NotRun("the batch came from a stream, and carries no ids")
        facts = self.runner.facts
        facts.records = [Record(None, names.in_columns(ids, at)) for at in self._places()]
        return bool(facts.records)
