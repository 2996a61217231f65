"""The path or id by which the user knows a record."""

from __future__ import annotations

import bisect
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from .child import instances_of
from .fields import Path, fields_of, is_array

_PATH_KEY = re.compile(r"(.*_)?(path|file|file_?name|filepath|url)s?", re.IGNORECASE)
_NO_RECORD = "labels?_|class_|cat|tok|input_|task_|pad|position_|user_|speaker_"
_ID_KEY = re.compile(rf"(id|uid|uuid|guid|key|__key__|name)s?|(?!{_NO_RECORD}).*_(id|uid|key|name)s?", re.IGNORECASE)
_LIST_NAME = re.compile(r"path|file|name|ids?$|keys?$|sample|imgs|images|urls?$", re.IGNORECASE)
_FILE_NAME = re.compile(r"[^\n]{1,1000}\.\w{1,5}")
_LONGEST = 1000
_DEEPEST = 16
_ROWS_COMPARED, _FEWEST_TELLING = 64, 8


def joined(path: str | None, identifier: str | None) -> str | None:
    return f"{path} ({identifier})" if path and identifier and identifier not in path else path or identifier


def shown(path: Any) -> str:
    """Relative to where the job runs, so that it holds in another copy of that folder."""
    text, here = os.fsdecode(path), os.getcwd() + os.sep
    return text[len(here) :] if text.startswith(here) else text


def innermost(dataset: Any, index: int | None = None) -> tuple[Any, Any]:
    """Beneath subsets, concatenations and other wrappers, and the record's index there."""
    for _ in range(_DEEPEST):
        own = getattr(dataset, "__dict__", {})
        inner = own.get("dataset")
        if "cumulative_sizes" in own and own.get("datasets"):
            part = bisect.bisect_right(own["cumulative_sizes"], index or 0)
            dataset, index = own["datasets"][part], index and index - (part and own["cumulative_sizes"][part - 1])
        elif inner is not None and "indices" in own:
            dataset, index = inner, None if index is None else int(own["indices"][index])
        elif hasattr(inner, "__getitem__" if size_of(dataset) else "__iter__") and size_of(inner) == size_of(dataset):
            dataset = inner
        else:
            break
    return dataset, index


def kind_of(dataset: Any) -> str:
    return type(innermost(dataset)[0]).__name__


def size_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def in_record(record: Any, other: Any = None) -> str | None:
    """From its own fields. One that it shares with the `other` record names neither."""
    others = {} if other is None else fields_of(other)
    pairs = [
        (path[-1], field)
        for path, field in fields_of(record).items()
        if path and (path not in others or _as_name(others[path]) != _as_name(field))
    ]
    return _of_pairs(pairs)


def id_columns(batch: Mapping[Path, Any]) -> dict[str, Any]:
    """Of the fields of a stream's batch, those that name its rows."""
    return {
        path[-1]: field
        for path, field in batch.items()
        if path
        and _is_naming(path[-1])
        and (isinstance(field, (list, tuple)) or (is_array(field) and len(field.shape) == 1))
    }


@lru_cache(maxsize=256)
def _is_naming(key: Any) -> bool:
    return isinstance(key, str) and bool(_ID_KEY.fullmatch(key) or _PATH_KEY.fullmatch(key))


def in_columns(columns: Mapping[str, Any], row: int) -> str | None:
    return _of_pairs((key, column[row]) for key, column in columns.items() if row < len(column))


def _of_pairs(pairs: Iterable[tuple[Any, Any]]) -> str | None:
    named = [(key, name) for key, value in pairs if isinstance(key, str) and (name := _as_name(value))]
    path = next((shown(name) for key, name in named if _PATH_KEY.fullmatch(key)), None)
    ids = sorted((each for each in named if _ID_KEY.fullmatch(each[0])), key=lambda each: "_" in each[0].strip("_"))
    path = path or next((shown(name) for _, name in named if _FILE_NAME.fullmatch(name) and os.path.isfile(name)), None)
    return joined(path, ids[0][1] if ids else None)


def _as_name(value: Any) -> str | None:
    if is_array(value) and not value.shape:
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    is_name = type(value) is int or (isinstance(value, str) and len(value) <= _LONGEST and "\n" not in value)
    return str(value) if is_name else None


class Listing:
    """The names in a data set's own lists and tables. Reading them loads no record."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._tables: dict[int, Any] = {}

    def name_of(self, index: int) -> str | None:
        dataset, at = innermost(self._dataset, index)
        size = size_of(dataset) or 0
        names = self._names(dataset, at)
        others = list(self._names(dataset, (at + 1) % size)) if size > 1 else []
        own = [name for name in names if name and name not in others]
        return next((name for name in own if _FILE_NAME.search(name)), next(iter(own), None))

    def _names(self, dataset: Any, at: int) -> Iterator[str | None]:
        if _is_arrow(dataset):
            yield self._in_arrow(dataset, at)
            return
        size = size_of(dataset)
        # timm keeps its list in a reader.
        owners = [
            dataset,
            *(each for key, each in getattr(dataset, "__dict__", {}).items() if key in ("reader", "parser")),
        ]
        for key, column in (pair for owner in owners for pair in list(getattr(owner, "__dict__", {}).items())):
            if isinstance(column, (list, tuple)) or is_array(column) or hasattr(type(column), "iloc"):
                if size_of(column) == size:
                    yield _in_column(key, column, at)
            elif _is_arrow(column) and len(column) == size:
                yield self._in_arrow(column, at)

    def _in_arrow(self, table: Any, at: int) -> str | None:
        """A Hugging Face data set. Trainers drop its id column, which the one that it was made of still has."""
        if id(table) not in self._tables:
            self._tables[id(table)] = _with_names(table)
        named = self._tables[id(table)]
        return None if named is None else in_record(_row_of(named, at))


def _with_names(table: Any) -> Any:
    """It, or a table of the same rows in the same order, that has a column of names."""
    places = range(0, len(table), max(1, len(table) // _ROWS_COMPARED))
    if in_record(_row_of(table, 0)):
        return table
    others = [each for each in instances_of(type(table)) if each is not table and len(each) == len(table)]
    known, *unvisited = ((each, [_row_of(each, at) for at in places]) for each in (table, *others))
    twins = [known]
    for twin, rows in twins:
        if in_record(rows[0]):
            return twin
        twins += [each for each in unvisited if _are_same_rows(rows, each[1])]
        unvisited = [each for each in unvisited if all(each is not other for other in twins)]
    return None


def _is_arrow(dataset: Any) -> bool:
    return any(kind.__module__ == "datasets.arrow_dataset" for kind in type(dataset).__mro__)


def _row_of(table: Any, at: int) -> dict[str, Any]:
    return dict(table.with_format("arrow")[at].to_pylist()[0])


def _are_same_rows(ones: list[dict[str, Any]], others: list[dict[str, Any]]) -> bool:
    """Columns that hardly vary would agree in any order."""
    shared = sorted(ones[0].keys() & others[0].keys())
    one, other = ([repr([row[key] for key in shared]) for row in rows] for rows in (ones, others))
    return one == other and len(one) - max(Counter(one).values()) >= min(_FEWEST_TELLING, len(one) // 2)


def _in_column(key: str, column: Any, at: int) -> str | None:
    entry = column.iloc[at] if hasattr(type(column), "iloc") else column[at]
    if hasattr(type(entry), "iloc") or isinstance(entry, Mapping):
        return _of_pairs(entry.items())
    if isinstance(entry, (list, tuple)) and entry and isinstance(entry[0], (str, os.PathLike)):
        entry = entry[0]
    name = _as_name(entry)
    if name is None or not isinstance(entry, (str, os.PathLike)):
        return name if _ID_KEY.fullmatch(key.lstrip("_")) else None
    is_file = isinstance(entry, os.PathLike) or (_FILE_NAME.fullmatch(name) and os.path.isfile(name))
    return (
        shown(name) if is_file or (_LIST_NAME.search(key) and (" " not in name or _FILE_NAME.fullmatch(name))) else None
    )
