"""Keep records away from the script. Others take their places, so batches keep their size and ranks their pace."""

from __future__ import annotations

import contextlib
import copy
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable

from ..base.errors import NotRun
from ..base.evidence import masked
from . import names
from .reader import Remote, reading
from .sources import DataSource, Record, as_index

_SECONDS_TO_LOOK = 120
# Without a list to look in, each record has to be loaded, so only this many are.
_MOST_LOADED = 16


@dataclass
class _Request:
    kind: str
    size: int | None
    records: Sequence[Record]
    # By the data set's id: the indices that it means there.
    found: dict[int, tuple[Callable[[], Any], frozenset[int]]] = field(default_factory=dict)
    was_applied: bool = False
    # It is for a data set that training does not read, and whose loader may come later.
    is_late: bool = False
    trouble: str = "the script made no loader of such a data set"


_requests: list[_Request] = []
_stream_names: set[str] = set()


def add(kind: str, size: int | None, records: Sequence[Record], is_given: bool = False, is_late: bool = False) -> None:
    if all(each.records != records or each.kind != kind for each in _requests):
        _requests.append(_Request(kind, size, records, was_applied=not is_given, is_late=is_late))
        _stream_names.update(record.name for record in records if record.index is None and record.name)


def summary_for(kind: str, count: int) -> str:
    what = "the data set" if kind in ("list", "tuple", "Dataset") else kind
    return f"Leave out {count:,} bad record{'s' * (count > 1)} of {what}."


def names_in_streams() -> bool:
    return bool(_stream_names)


def refusals(only_if_met: bool) -> list[str]:
    """`only_if_met` passes over a kind of data set that no loader has been given yet."""
    return [
        f"The records of {each.kind} in the remedies file were NOT left out: {each.trouble}. "
        "Run without --remedies to find them again."
        for each in _requests
        if not each.was_applied and ((each.found and not each.is_late) or not only_if_met)
    ]


class Substitutes:
    """For one pass of a loader."""

    def __init__(self, source: DataSource) -> None:
        self._source = source
        self._bad: frozenset[int] = frozenset()
        self._known = 0
        self._previous: Sequence[Any] = ()

    def of(self, indices: Sequence[Any]) -> Sequence[Any]:
        """The same object, if none of them is left out."""
        if self._known < len(_requests):
            self._bad = self._bad.union(*(_indices_in(self._source, each) for each in _requests[self._known :]))
            self._known = len(_requests)
        if self._bad and not self._source.is_stream and not self._bad.isdisjoint(map(as_index, indices)):
            indices = self._replaced([as_index(index) for index in indices])
        self._previous = indices
        return indices

    def _replaced(self, indices: list[Any]) -> list[Any]:
        # Twins in one batch can be a fault of their own. But where batches differ in size, they are cut to a budget
        # of memory, which a record from another could break.
        earlier = map(as_index, self._previous if len(self._previous) == len(indices) else ())
        spare = [index for index in earlier if index not in self._bad and index not in indices]
        others: Iterable[int] = indices if self._previous else ()
        spare = spare or [index for index in others if index not in self._bad]
        if not spare:
            size, taken = len(self._source.dataset), self._bad.union(indices)
            nearby = ((indices[0] + step) % size for step in range(len(taken) + len(indices)))
            spare = (
                [index for index in nearby if index not in taken]
                or [i for i in indices if i not in self._bad]
                or indices
            )
        return [spare[at % len(spare)] if index in self._bad else index for at, index in enumerate(indices)]


class FilteredStream:
    """The first sound record takes the place of each that is left out."""

    def __init__(self, records: Iterator[Any]) -> None:
        self._records = records
        self._spare: list[Any] = []
        self._owed = 0

    def __iter__(self) -> FilteredStream:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._records, name)

    def __next__(self) -> Any:
        while not (self._owed and self._spare):
            record = next(self._records)
            if names.in_record(record) not in _stream_names:
                self._spare = self._spare or [copy.deepcopy(record)]
                return record
            self._owed += 1
        self._owed -= 1
        return copy.deepcopy(self._spare[0])


def _indices_in(source: DataSource, request: _Request) -> frozenset[int]:
    dataset = source.dataset
    if names.kind_of(dataset) != request.kind:
        return frozenset()
    known = request.found.get(id(dataset))
    if known is not None and known[0]() is dataset:
        return known[1]
    indices: frozenset[int] = frozenset()
    try:
        if not source.is_stream:
            with reading(source) as reader:
                indices = _look_up(reader, request, len(dataset))
        request.was_applied = True
    except NotRun as reason:
        request.trouble = str(reason)
    request.found[id(dataset)] = lambda: None, indices
    with contextlib.suppress(TypeError):
        request.found[id(dataset)] = weakref.ref(dataset), indices
    return indices


def _are_named_alike(reader: Remote, deadline: float, size: int, found: dict[int, Record], at: list[int]) -> bool:
    sample = at[:: max(1, len(at) // _MOST_LOADED)]
    now = reader.ask(deadline, "identify", sample, next((each for each in range(size) if each not in found), None))
    # A record that is served from a cache opens no file, and has only its listed name.
    return any(masked(each.name) in masked([found[each.index].name, each.listed]) for each in now)


def _look_up(reader: Remote, request: _Request, size: int) -> frozenset[int]:
    records, deadline = request.records, time.monotonic() + _SECONDS_TO_LOOK
    indices = [record.index for record in records if record.index is not None and record.index < size]
    wanted = [record.listed for record in records]
    if all(wanted):
        if size == request.size and masked(reader.ask(deadline, "listed", indices)) == masked(wanted):
            found = dict(zip(indices, records))
        else:
            by_name = dict(zip(wanted, records))
            listing = enumerate(reader.ask(deadline, "listed", range(size)))
            found = {at: by_name[name] for at, name in listing if name in by_name}
        # The validation set may list the same names, of files in another folder.
        doubtful = [at for at, record in found.items() if record.name != record.listed]
        if found and (not doubtful or _are_named_alike(reader, deadline, size, found, doubtful)):
            return frozenset(found)
        raise NotRun("the data set has changed, and lists none of their names")
    if size != request.size:
        raise NotRun(f"the data set has changed from {request.size or 0:,} records to {size:,}")
    sample = records[:: max(1, len(records) // _MOST_LOADED)]
    other = min(set(range(min(size, len(indices) + 1))).difference(indices), default=None)
    for then, now in zip(sample, reader.ask(deadline, "identify", [record.index for record in sample], other)):
        if masked(then.name) != masked(now.name) or (then.digest and then.digest != now.digest):
            raise NotRun(f"the data set has changed, and has another record at index {then.index}")
    return frozenset(indices)
