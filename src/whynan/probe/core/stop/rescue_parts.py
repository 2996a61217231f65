"""The rescue of a sharded model, in a folder that all ranks share. Some may be stuck, so none waits for another."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterable
from typing import Any, BinaryIO, Protocol

from ..base.files import private_file

# A folder that has this file is whole.
INDEX_NAME = ".metadata"
_UPDATE, _KEPT = "update-", "kept-"


class Shards(Protocol):
    """One rank's share of a state."""

    def write(self, file: BinaryIO) -> list[Any]:
        """Returns the list of what it wrote, as JSON. May raise `NoRescue`."""

    def write_index(self, lists: dict[str, list[Any]], file: BinaryIO) -> None:
        """From every rank's list, by the name of its file. May raise `NoRescue`."""

    def load_lines(self, folder: str) -> list[str]: ...


class RescueParts:
    def __init__(self, run_folder: str, job: str | None, rank: int, size: int) -> None:
        # Each launcher has a run folder of its own, and they share the output folder.
        runs, run = os.path.split(run_folder)
        self._root = os.path.join(os.path.dirname(runs), "rescues", job or f"{run}-{os.getpid()}")
        self._rank, self._size = rank, size

    @property
    def is_begun(self) -> bool:
        return os.path.isdir(self._root)

    def folder(self, updates: int) -> str:
        return os.path.join(self._root, f"{_UPDATE}{updates}")

    def is_whole(self, updates: int) -> bool:
        return os.path.isfile(os.path.join(self.folder(updates), INDEX_NAME))

    def has_own(self, updates: int) -> bool:
        return os.path.isfile(self._list(updates, self._rank))

    def count_missing(self, updates: int) -> int:
        return self._size - sum(name.endswith(".json") for name in _names_in(self.folder(updates)))

    def write(self, shards: Shards, updates: int) -> None:
        _make_private(self._root, self.folder(updates))
        with private_file(os.path.join(self.folder(updates), _file_of(self._rank))) as file:
            content = shards.write(file)
        _write_json(self._list(updates, self._rank), content)

    def complete(self, shards: Shards, updates: int) -> None:
        """Two ranks may both see all the parts. They then write the same index."""
        if self.is_whole(updates) or self.count_missing(updates):
            return
        lists = {_file_of(rank): _read_json(self._list(updates, rank)) for rank in range(self._size)}
        with private_file(os.path.join(self.folder(updates), INDEX_NAME)) as file:
            shards.write_index(lists, file)

    def agree(self, latest: int, older: Iterable[int]) -> int | None:
        """NaN may reach the ranks at different updates. This is the last one that all have kept, once all have said."""
        _make_private(self._root)
        paths = [os.path.join(self._root, f"{_KEPT}{rank}.json") for rank in range(self._size)]
        _write_json(paths[self._rank], [latest, *(each for each in older if each < latest)])
        if not all(map(os.path.isfile, paths)):
            return None
        return max(set.intersection(*(set(_read_json(path)) for path in paths)), default=None)

    def drop_older_than(self, updates: int) -> None:
        """That one is whole, and each of the others may be as large."""
        for name in _names_in(self._root):
            if name.startswith(_UPDATE) and int(name[len(_UPDATE) :]) < updates:
                shutil.rmtree(os.path.join(self._root, name), ignore_errors=True)

    def drop_own(self, updates: int) -> None:
        """Of an update that will never be whole."""
        with contextlib.suppress(OSError):
            os.remove(self._list(updates, self._rank))
            os.remove(os.path.join(self.folder(updates), _file_of(self._rank)))
            os.rmdir(self.folder(updates))

    def _list(self, updates: int, rank: int) -> str:
        return os.path.join(self.folder(updates), f"rank-{rank}.json")


def _file_of(rank: int) -> str:
    return f"rank-{rank}.distcp"


def _names_in(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []


def _make_private(*folders: str) -> None:
    """Each is named, since `makedirs` gives the mode only to the last of a path."""
    for folder in folders:
        os.makedirs(folder, 0o700, exist_ok=True)


def _write_json(path: str, content: Any) -> None:
    with private_file(path) as file:
        file.write(json.dumps(content).encode())


def _read_json(path: str) -> Any:
    with open(path, "rb") as file:
        return json.load(file)
