"""Load records again, outside the training. A key is a record's index, or its place in a stream."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from ..base.errors import NotRun
from . import child, comparison, fields, names
from .sources import DataSource, Record

_CODE = (".py", ".pyc", ".so")
# The first records of a stream are kept, to stand beside the bad ones.
_STREAM_HEAD = 4096
REDRAWS = 4


class Reader:
    """A record stays as it was loaded until it is forgotten, so that tests differ by no random draw."""

    def __init__(self, source: DataSource) -> None:
        self._source = source
        self._records: dict[Any, Any] = {}
        self._files: dict[Any, list[str]] = {}
        self._taken = 0
        self._first_name: str | None = None

    @cached_property
    def _stream(self) -> Iterator[Any]:
        records: Iterable[Any] = self._source.dataset
        return iter(records)

    @cached_property
    def _listing(self) -> names.Listing:
        return names.Listing(self._source.dataset)

    def _record(self, key: Any) -> Any:
        if key not in self._records:
            child.opened.clear()
            self._records[key] = self._source.load(key)
            self._files[key] = [path for path in child.opened if not path.endswith(_CODE) and os.path.isfile(path)]
        return self._records[key]

    def forget(self, keys: Sequence[Any]) -> None:
        for key in keys:
            self._records.pop(key, None)
            self._files.pop(key, None)

    def take(self, count: int) -> list[int]:
        """The next of a stream. It ends where it starts over."""
        first = self._taken
        for record in islice(self._stream, count):
            name = names.in_record(record)
            if name is None:
                raise NotRun("the records of the stream have no ids")
            if self._taken and name == self._first_name:
                self._stream = iter(())
                break
            self._first_name = self._first_name or name
            self._records[self._taken] = record
            self._taken += 1
        return list(range(first, self._taken))

    def batch(self, keys: Sequence[Any], mended: tuple[Any, Any, str] | None = None) -> list[Any]:
        """Its arrays. `mended` is a record, another, and the field that the first takes from the second."""

        def copied(key: Any) -> Any:  # a collate function may change what it is given
            lent = fields.fields_of(self._record(mended[1])) if mended and key == mended[0] else {}
            lent = {path: field for path, field in lent.items() if mended and fields.label_of(path) == mended[2]}
            return fields.mapped(self._record(key), lambda path, field: fields.own_copy(lent.get(path, field)))

        return fields.arrays_in(self._source.collate([copied(key) for key in keys]))

    def nonfinite(self, keys: Sequence[Any]) -> list[frozenset[str]]:
        return [fields.nonfinite_in(self._record(key)) for key in keys]

    def is_steady(self, key: Any) -> bool:
        """Whether it is the same at each load."""
        digest = fields.digest_of(self._record(key))
        return self._source.is_stream or all(fields.digest_of(self._source.load(key)) == digest for _ in range(2))

    def always_nonfinite(self, keys: Sequence[Any]) -> list[Any]:
        """Those of them that are so at nearly every load."""
        if self._source.is_stream:
            return list(keys)
        load = self._source.load
        return [key for key in keys if sum(not fields.nonfinite_in(load(key)) for _ in range(REDRAWS)) <= 1]

    def keeps_order(self, keys: Sequence[Any]) -> bool:
        """Whether the rows of a batch are its records, in order."""
        pairs = zip(self.batch(keys), self.batch([*keys[1:], keys[0]]))
        rows = [(one, other) for one, other in pairs if len(one.shape) and len(one) == len(other) == len(keys)]
        digests = [[[fields.digest_of(row) for row in array] for array in pair] for pair in rows]
        return bool(digests) and all([*one[1:], one[0]] == other for one, other in digests)

    def check(self, start: int, stop: int, seconds: float) -> tuple[dict[int, frozenset[str]], int, int]:
        """Those that are not finite, how far it got, and how many could not be loaded."""
        found, unreadable, until = {}, 0, time.monotonic() + seconds
        while start < stop and time.monotonic() < until:
            if self._source.is_stream and start == self._taken and not self.take(1):
                break
            try:
                record = self._records[start] if start in self._records else self._source.load(start)
            except NotRun:
                raise
            except Exception:
                unreadable += 1
            else:
                if bad := fields.nonfinite_in(record):
                    found[start] = bad
                elif self._source.is_stream and start >= _STREAM_HEAD:
                    del self._records[start]
            child.opened.clear()
            start += 1
        return found, start, unreadable

    def identify(self, keys: Sequence[Any], other: Any) -> list[Record]:
        """`other` is any other record. What two records share names neither."""
        return [self._identify(key, other) for key in keys]

    def _identify(self, key: Any, other: Any) -> Record:
        if self._source.is_stream:
            return Record(None, names.in_record(self._record(key)))
        is_kept, record = key in self._records, self._record(key)
        own = names.in_record(record, None if other is None else self._record(other))
        listed = self.listed([key])[0] if type(key) is int else str(key)
        files = [path for path in self._files[key] if path not in self._files.get(other, ())]
        # An augmentation may open other records' files too.
        known = [path for path in files if os.path.splitext(os.path.basename(path))[0] in f"{listed} {own}"]
        path = next(map(names.shown, known or files), None)
        name = names.joined(
            names.joined(path, listed and listed.partition(" (")[0]) if known or not listed else listed, own
        )
        digest = fields.digest_of(record) if name is None and self.is_steady(key) else None
        self.forget([] if is_kept else [key])
        return Record(key if type(key) is int else None, name, listed, digest)

    def listed(self, indices: Sequence[int]) -> list[str | None]:
        try:
            return [self._listing.name_of(index) for index in indices]
        except (AttributeError, LookupError, TypeError, ValueError):  # an attribute was not what its name suggests
            return [None] * len(indices)

    def magnitudes(self, keys: Sequence[Any]) -> list[dict[str, float]]:
        """Of each field of floats, its largest value."""
        return [fields.magnitudes_in(self._source.load(key)) for key in keys]

    def labels(self, key: Any) -> list[str]:
        return [
            fields.label_of(path)
            for path, field in fields.fields_of(self._record(key)).items()
            if fields.numbers_of(field)
        ]

    def compare(self, bad: Any, normal: Any, wrong: Sequence[str]) -> list[dict[str, Any]]:
        return comparison.compare(self._record(bad), self._record(normal), wrong)


class Remote:
    """A `Reader` in a child process, or in this one where the data set needs that, as one on a GPU does."""

    def __init__(self, source: DataSource) -> None:
        self.source, self._own = source, Reader(source)
        self._child = child.Child(self._make, source.is_stream) if child.CAN_FORK and source.can_fork() else None
        self._call: tuple[str, tuple[Any, ...]] = "", ()

    def _make(self) -> Reader:
        self.source.enter_child()
        return self._own

    @property
    def is_child(self) -> bool:
        return self._child is not None

    def send(self, method: str, *args: Any) -> None:
        self._call = method, args
        if self._child is not None:
            self._child.send(method, *args)

    def receive(self, deadline: float) -> Any:
        if self._child is not None:
            return self._child.receive(deadline)
        with self.source.undisturbed():
            try:
                return getattr(self._own, self._call[0])(*self._call[1])
            except Exception as error:
                trouble = child.trouble_of(error)
        raise NotRun(trouble)

    def ask(self, deadline: float, method: str, *args: Any) -> Any:
        self.send(method, *args)
        return self.receive(deadline)

    def close(self) -> None:
        if self._child is not None:
            self._child.close()


def reading(source: DataSource) -> contextlib.closing[Remote]:
    return contextlib.closing(Remote(source))
