"""The last finite weights and optimizer state: when a copy of them is taken, and the file that they go to."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, Callable

from ..base import free_space
from ..base.files import private_file
from ..base.rate_limit import RateLimit
from ..record.snapshots import TrainingState
from .rescue_parts import RescueParts, Shards

# Of the free memory and of the time, for a copy that is taken just before a bad update.
EMERGENCY_SHARE, _EMERGENCY_TIME = 0.25, 0.05


class NoRescue(Exception):
    """The message completes "No rescue file was written: ..."."""


class Rescue:
    """Each `read` returns the state as it is now, which must be finite."""

    def __init__(self, run_folder: str, note: Callable[[str, str], None]) -> None:
        self._run_folder, self._note = run_folder, note
        self._state: TrainingState | None = None
        self._updates = 0
        self._is_written = False
        self._mapped: str | None = None
        self._emergency = RateLimit(_EMERGENCY_TIME, free_uses=3)
        self._writing = RateLimit(_EMERGENCY_TIME, free_uses=3)
        self.file: dict[str, Any] | None = None
        # A script may "recover" to weights that are finite and ruined. Its next death must not cost the first file.
        self.is_final = False
        # For a sharded model: this rank's place in its job, and the older states that it has, by their updates.
        self.parts = RescueParts(run_folder, None, 0, 1)
        self.snapshots: Callable[[], dict[int, TrainingState]] = dict
        # The update of which this rank has written its part, while others' are missing.
        self._unfinished: int | None = None

    def keep(self, read: Callable[[], TrainingState], updates: int, is_last_chance: bool = False) -> None:
        """The next update may corrupt the weights."""
        if self.is_final or not (is_last_chance or self._emergency.allows):
            return
        with self._emergency.timing():
            state, older = read(), (self._state, self._updates, self._is_written)
            self.hold(state, updates)
            if state.size(whole=False) <= EMERGENCY_SHARE * free_space.free_memory():
                state.copy_to_host()
            elif not self._move_to_disk(state):
                self._state, self._updates, self._is_written = older

    def _move_to_disk(self, state: TrainingState) -> bool:
        path = self._path(state)
        with self._noting_failure():
            if _shards_of(state) is None:
                if self.write(is_last_chance=True):
                    state.move_to_file(path)
                    self._mapped = path
                return self._is_written
            # A rank's part lacks what others write for it, so it cannot serve to put the weights back.
            self._check_room(state.size(whole=False))
            with private_file(path) as file:
                state.write(file)
            state.move_to_file(path)
            self._mapped = path
            with contextlib.suppress(OSError):  # the mapping outlives the name, except on Windows
                os.remove(path)
            return True
        return False

    def hold(self, state: TrainingState, updates: int) -> None:
        self._state, self._updates, self._is_written = state, updates, False

    def forget(self) -> None:
        """The script has moved on to another model."""
        self._state, self.is_final = None, False

    def write(self, is_last_chance: bool = False) -> bool:
        state = self._state
        if self._is_written:
            self.complete()
        if self._is_written or not (is_last_chance or self._writing.allows):
            return self._is_written
        with self._noting_failure():
            if state is None:
                raise NoRescue("the weights were spoiled with no warning, and no copy of them had been kept")
            if (shards := _shards_of(state)) is not None:
                with self._writing.timing():
                    self._write_part(state, shards, self._updates)
            else:
                path = self._path(state)
                self._check_room(state.size(whole=True))
                with self._writing.timing(), private_file(path) as file:
                    state.write(file)
                self.file = {"path": path, "updates": self._updates, "load": state.load_lines(path)}
            self._is_written = True
        self.complete()
        return self._is_written

    def _write_part(self, state: TrainingState, shards: Shards, updates: int) -> None:
        parts, abandoned = self.parts, self._unfinished
        if abandoned is not None and abandoned != updates and parts.count_missing(abandoned):
            parts.drop_own(abandoned)
        if not parts.has_own(updates):
            self._check_room(state.size(whole=True) * parts.count_missing(updates))  # they share the disk
            parts.write(shards, updates)
        folder, self._unfinished = parts.folder(updates), updates
        self.file = {"path": folder, "updates": updates, "load": shards.load_lines(folder), "sharded": True}
        parts.complete(shards, updates)

    def complete(self) -> None:
        """Look again for the other ranks' parts. If theirs are of another update, write one that all have."""
        state, updates = self._state, self._unfinished
        if state is None or updates is None or not self._is_written:
            return
        with self._noting_failure():
            if not self.parts.is_whole(updates):
                kept = {**self.snapshots(), self._updates: state}
                agreed = self.parts.agree(self._updates, kept)
                if agreed is None or (shards := _shards_of(kept[agreed])) is None:
                    return
                self._write_part(kept[agreed], shards, updates := agreed)
            if self.parts.is_whole(updates):
                self._unfinished = None
                self.parts.drop_older_than(updates)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a framework's writer has its own errors for a full disk
            if str(error):
                self._note("rescue", f"No rescue file was written: {error}.".splitlines()[0])

    def _check_room(self, size: int) -> None:
        if not free_space.disk_has_room(self._run_folder, size):
            raise NoRescue(f"the disk has too little room for its {size / 1e6:,.0f} MB")

    def put_back(self) -> bool:
        return self._state is not None and self._state.put_back()

    def _path(self, state: TrainingState) -> str:
        stem = os.path.join(self._run_folder, f"rescue-{os.getpid()}")
        # Windows does not replace a file that is mapped, so there two names take turns.
        is_taken = os.name == "nt" and self._mapped == stem + state.suffix
        return stem + "-b" * is_taken + state.suffix


def _shards_of(state: TrainingState) -> Shards | None:
    """A state that may be split among ranks has the method `shards`."""
    return state.shards() if hasattr(state, "shards") else None
