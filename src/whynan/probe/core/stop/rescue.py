"""The last finite weights and optimizer state: when a copy of them is taken, and the file that they go to."""

from __future__ import annotations

import os
from typing import Any, Callable

from ..base import free_space
from ..base.files import private_file
from ..base.rate_limit import RateLimit
from ..record.snapshots import TrainingState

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
        self._emergency = RateLimit(_EMERGENCY_TIME, free_uses=3)
        self._writing = RateLimit(_EMERGENCY_TIME, free_uses=3)
        self.file: dict[str, Any] | None = None
        # A script may "recover" to weights that are finite and ruined. Its next death must not cost the first file.
        self.is_final = False

    def keep(self, read: Callable[[], TrainingState], updates: int, is_last_chance: bool = False) -> None:
        """The next update may corrupt the weights."""
        if self.is_final or not (is_last_chance or self._emergency.allows):
            return
        with self._emergency.timing():
            state, older = read(), (self._state, self._updates, self._is_written)
            self.hold(state, updates)
            if state.size(whole=False) <= EMERGENCY_SHARE * free_space.free_memory():
                state.copy_to_host()
            elif self.write(is_last_chance=True):
                state.move_to_file(self._path(state))
            else:
                self._state, self._updates, self._is_written = older

    def hold(self, state: TrainingState, updates: int) -> None:
        self._state, self._updates, self._is_written = state, updates, False

    def forget(self) -> None:
        """The script has moved on to another model."""
        self._state, self.is_final = None, False

    def write(self, is_last_chance: bool = False) -> bool:
        state = self._state
        if self._is_written or not (is_last_chance or self._writing.allows):
            return self._is_written
        try:
            if state is None:
                raise NoRescue("the weights were spoiled with no warning, and no copy of them had been kept")
            size, path = state.size(whole=True), self._path(state)
            if not free_space.disk_has_room(self._run_folder, size):
                raise NoRescue(f"the disk has too little room for its {size / 1e6:,.0f} MB")
            with self._writing.timing(), private_file(path) as file:
                state.write(file)
        except Exception as error:  # a framework's writer has its own errors for a full disk
            if str(error):
                self._note("rescue", f"No rescue file was written: {error}.".splitlines()[0])
            return False
        self._is_written = True
        self.file = {"path": path, "updates": self._updates, "load": state.load_lines(path)}
        return True

    def put_back(self) -> bool:
        return self._state is not None and self._state.put_back()

    def _path(self, state: TrainingState) -> str:
        return os.path.join(self._run_folder, f"rescue-{os.getpid()}{state.suffix}")
