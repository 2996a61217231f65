"""What a loader has handed to the script. A healthy step pays only for keeping its indices."""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Callable, NamedTuple

from ..base.errors import NotRun
from ..base.locations import Site


class Record(NamedTuple):
    # Into the data set that the loader was given. None in a stream.
    index: int | None  # type: ignore[assignment]
    name: str | None = None
    # Its name in the data set's own lists, where it can be looked up without loading anything.
    listed: str | None = None
    # Of its values, if it has no name and is the same at each load.
    digest: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value or name in ("index", "name")}


class DataSource:
    """One pass of a loader over a data set. An adapter says how that loader makes a batch."""

    is_stream = False
    workers = 0

    def __init__(self, dataset: Callable[[], Any]) -> None:
        self._dataset = dataset
        self.earlier: deque[Sequence[Any]] = deque(maxlen=64)

    @property
    def dataset(self) -> Any:
        dataset = self._dataset()
        if dataset is None:
            raise NotRun("the script no longer holds the data set")
        return dataset

    def collate(self, records: list[Any]) -> Any:
        raise NotImplementedError

    def load(self, index: Any) -> Any:
        return self.dataset[index]

    def owners(self) -> Any:
        """Holding these keeps it able to load."""
        return self._dataset()

    def collate_site(self) -> Site | None:
        return None

    def can_fork(self) -> bool:
        return True

    def enter_child(self) -> None:
        """Make a forked process ready to load, as the loader does with its workers."""

    def undisturbed(self) -> AbstractContextManager[Any]:
        """Where no child can load: puts the data set and the random streams back afterwards."""
        raise NotRun("the data set cannot be read in another process")

    def deliver(self, indices: Sequence[Any], ids: dict[str, Any] | None = None) -> Delivery:
        delivery = Delivery(self, indices, ids)
        self.earlier.append(indices)
        recent.append(delivery)
        return delivery


class Delivery:
    """One batch. That of a stream has no indices, and may have columns of ids."""

    __slots__ = ("ids", "indices", "number", "source")

    def __init__(self, source: DataSource, indices: Sequence[Any], ids: dict[str, Any] | None) -> None:
        self.source, self.indices, self.ids = source, indices, ids
        self.number: int = recent[-1].number + 1 if recent else 0

    @property
    def keys(self) -> list[Any]:
        return [as_index(index) for index in self.indices]


# Of all the loaders in this process. A step of one framework may be fed by another's loader.
recent: deque[Delivery] = deque(maxlen=32)


def as_index(key: Any) -> Any:
    """A sampler may give NumPy's or a tensor's integers, or keys of any other kind."""
    try:
        return operator.index(key)
    except TypeError:
        return key


def weakly(owner: Any, name: str) -> Callable[[], Any]:
    """Reads `owner`'s attribute, and keeps neither alive. A list cannot be held weakly, so its owner stands in."""
    with contextlib.suppress(TypeError):
        return weakref.ref(getattr(owner, name))
    holder = weakref.ref(owner)
    return lambda: getattr(holder(), name, None)
