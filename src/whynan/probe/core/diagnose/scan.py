"""Put the rest of the data set to the test that the bad records failed."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

from ..base.errors import NotRun
from ..data import names
from ..data.reader import Remote, reading
from ..replay.protocols import TakesBatches
from ..trace.origin import find_origin
from .facts import SCANNING, Scan
from .records import RecordSearch

_SLICE_SECONDS = 0.5
_MOST_PROCESSES = 32
_MOST_RECORDS = 100_000
_MOST_FIELDS_TRIED = 8
_LONGEST_STREAM = 1 << 40


def note_known(search: RecordSearch) -> Scan:
    """Those of the bad step alone, as a scan that has not begun."""
    facts, source = search.runner.facts, search.delivery.source
    known = [record for record in facts.records if source.is_stream or record.index in search.faulty]
    total = None if source.is_stream else names.size_of(source.dataset)
    facts.scan = Scan(names.kind_of(source.dataset), total, len(known), known, unsteady=len(facts.records) - len(known))
    return facts.scan


class Scanner:
    def __init__(self, search: RecordSearch, is_whole: bool) -> None:
        """`is_whole`: the user has asked for all of it, so every core may be used."""
        self._search, self._runner, self._source = search, search.runner, search.delivery.source
        self._scan, self._is_whole = note_known(search), is_whole
        self._keys: list[Any] = list(search.faulty)
        self._told_at = 0.0
        # By the fields that are not finite: whether such a record breaks the step. A NaN may be a mask.
        self._is_harmful: dict[frozenset[str], bool] = {}

    def run(self) -> None:
        facts, scan = self._runner.facts, self._scan
        try:
            if self._source.is_stream:
                with contextlib.suppress(NotRun):
                    self._search.find_filler(self._search.ask("take", 2 * self._search.size))
            elif scan.total is None or not all(type(key) is int for key in self._search.delivery.keys):
                raise NotRun("the data set's records are not numbered")
            signs = self._search.ask("nonfinite", self._keys)
            self._is_harmful.update(dict.fromkeys(filter(None, signs), True))
            self._compare()
            if all(signs) if signs else facts.failure is None:
                self._by_loading()
            elif self._search.filler and facts.records:
                self._by_replaying()
            scan.is_complete = scan.checked == scan.total
        except NotRun as reason:
            scan.stopped_because = str(reason)
        with contextlib.suppress(NotRun):
            self._compare()

    def _tell(self) -> None:
        if time.monotonic() > self._told_at + _SLICE_SECONDS:
            self._runner.announce(SCANNING)
            self._told_at = time.monotonic()
        if len(self._scan.records) > _MOST_RECORDS:
            raise NotRun(f"over {_MOST_RECORDS:,} records are bad")

    def _add(self, keys: list[Any], by_loading: bool) -> None:
        search, scan = self._search, self._scan
        fresh = [key for key in keys if key not in search.faulty]
        if not fresh:
            return
        steady = search.always_failing(fresh, by_loading)
        scan.unsteady += len(fresh) - len(steady)
        named = search.ask("identify", steady, search.other_than(steady)) if steady else []
        scan.records = sorted(dict.fromkeys([*scan.records, *named]), key=lambda record: record.index or 0)
        self._keys += steady

    def _by_loading(self) -> None:
        search, scan = self._search, self._scan
        total = scan.total or _LONGEST_STREAM
        with self._readers() as readers:
            shares = {
                reader: [total * at // len(readers), total * (at + 1) // len(readers)]
                for at, reader in enumerate(readers)
            }
            scan.checked = 0
            while shares:
                self._runner.do(SCANNING, self._tell, quiet=True)
                for reader, share in shares.items():
                    reader.send("check", *share, _SLICE_SECONDS)
                answers = {
                    reader: reader.receive(self._runner.recorded.deadline + 2 * _SLICE_SECONDS) for reader in shares
                }
                for reader, (found, reached, unreadable) in answers.items():
                    start, stop = shares[reader]
                    self._add([key for key, signs in found.items() if self._harms(key, signs)], True)
                    search.ask(
                        "forget", [key for key in found if key not in self._keys[:1] and key not in search.filler]
                    )
                    scan.checked += reached - start - unreadable
                    shares[reader][0] = reached
                    if reached in (start, stop):
                        del shares[reader]
        scan.total = scan.total or scan.checked

    @contextlib.contextmanager
    def _readers(self) -> Iterator[list[Remote]]:
        """By default no more than the loader has workers, which the job is known to have room for."""
        own, count = self._search.reader, 1
        if own.is_child and not self._source.is_stream:
            count = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES if self._is_whole else self._source.workers)
        with contextlib.ExitStack() as stack:
            yield [own, *(stack.enter_context(reading(self._source)) for _ in range(count - 1))]

    def _harms(self, key: Any, signs: frozenset[str]) -> bool:
        search = self._search
        if signs not in self._is_harmful:
            if search.filler and search.ask("is_steady", key):
                self._is_harmful[signs] = search.fails([key])
            else:
                usual = search.ask("nonfinite", search.filler[:1])
                self._is_harmful[signs] = not usual or not signs <= usual[0]
        return self._is_harmful[signs]

    def _by_replaying(self) -> None:
        search, scan = self._search, self._scan
        scan.checked = 0
        for keys in self._groups():
            self._tell()
            found = search.failing_among([key for key in keys if key not in search.faulty])
            same = [key for key in found or () if self._fails_alike(key)]
            scan.unsteady += (found is None) + len(found or ()) - len(same)
            self._add(same, False)
            scan.checked += len(keys)
            search.ask("forget", [key for key in keys if key not in search.filler and key not in self._keys[:1]])
        scan.total = scan.checked

    def _groups(self) -> Iterator[list[int]]:
        size, total = self._search.size, self._scan.total or 0
        if self._source.is_stream:
            yield from (list(range(size)), list(range(size, 2 * size)))
            yield from iter(lambda: self._search.ask("take", size), [])
        yield from (list(range(start, min(start + size, total))) for start in range(0, total, size))

    def _fails_alike(self, key: Any) -> bool:
        """At the same op, and not where the model happens to be weak."""
        first, recorded = self._runner.facts.origin, self._runner.recorded
        assert isinstance(recorded, TakesBatches)
        symptom = recorded.trace_of(self._search.batch_of([key])).symptom
        ops = [origin and origin.op for origin in (first, find_origin(symptom) if symptom else None)]
        return len({op and (op.subject.name, op.inner_site) for op in ops}) == 1

    def _compare(self) -> None:
        """Which field is wrong: one that is not finite, or one that a normal record's can replace."""
        search, facts = self._search, self._runner.facts
        normal = search.other_than(self._keys)
        if facts.comparison is not None or not self._keys or normal is None:
            return
        with self._runner.until(max(self._runner.recorded.deadline, time.monotonic() + 2)):
            bad = self._keys[0]
            signs, usual = search.ask("nonfinite", [bad, normal])
            wrong = list(signs - usual)
            for label in search.ask("labels", bad)[:_MOST_FIELDS_TRIED] if search.filler and not wrong else ():
                with contextlib.suppress(NotRun):
                    wrong += [] if search.fails([bad], (bad, normal, label)) else [label]
            both = search.ask("identify", [bad], normal) + search.ask("identify", [normal], bad)
            fields = search.ask("compare", bad, normal, wrong)
            facts.comparison = {"bad": both[0].to_json(), "normal": both[1].to_json(), "fields": fields}
