"""A few copies of the training's state in host memory, spaced so that one is older than whatever goes wrong."""

from __future__ import annotations

import time
from typing import BinaryIO, Callable, NamedTuple, Protocol

from ..base import free_space

# Of the memory that is free to this process, and of the run's time.
SHARE_OF_MEMORY, _SHARE_OF_TIME = 0.1, 0.01
_MOST_KEPT = 8
_FEWEST_UPDATES_APART = 32
_BYTES_AN_UPDATE = 1 << 20
_NO_ROOM_PAUSE_SECONDS = 60.0
_BEGAN_AT = time.monotonic()


class TrainingState(Protocol):
    """The weights, buffers and optimizer state. At first it only refers to the script's own."""

    # Such as ".pt".
    suffix: str
    on_accelerator: bool

    @property
    def device_seconds(self) -> float:
        """How long a device goes on copying after `copy_to_host` has returned."""

    def size(self, whole: bool) -> int:
        """The bytes of what training changes; or of the `whole` file, with frozen weights."""

    def copy_to_host(self) -> None: ...

    def write(self, file: BinaryIO) -> None:
        """May raise `NoRescue`."""

    def move_to_file(self, path: str) -> None:
        """`write` has filled that file. From now on, take the values from there."""

    def load_lines(self, path: str) -> list[str]:
        """What the user pastes into the script to go on from the file."""

    def put_back(self) -> bool:
        """Into the script's own tensors. False if that cannot be done."""


class Snapshot(NamedTuple):
    """The state in which that step began."""

    step: int
    updates: int
    state: TrainingState
    size: int


class Snapshots:
    def __init__(self, note: Callable[[str, str], None]) -> None:
        self.kept: list[Snapshot] = []
        # Ranks can go back together only to the same step, so there the size sets the pace, and no clock.
        self.are_in_step = False
        self._note = note
        self._due_at_update = 0
        self._seconds_spent = self._paused_until = 0.0
        self._free_memory: int | None = None

    def is_due(self, updates: int) -> bool:
        if updates < self._due_at_update:
            return False
        now = time.monotonic()
        is_affordable = self.are_in_step or not self.kept or self._seconds_spent <= _SHARE_OF_TIME * (now - _BEGAN_AT)
        return is_affordable and now >= self._paused_until

    def take(self, read: Callable[[], TrainingState], step: int, updates: int) -> Snapshot | None:
        began = time.monotonic()
        state = read()
        size = state.size(whole=False)
        # Asking the system takes longer than copying a small model.
        if self._free_memory is None or size * _MOST_KEPT > self._free_memory // 100:
            self._free_memory = free_space.free_memory()
        room = SHARE_OF_MEMORY * (self._free_memory + sum(each.size for each in self.kept))
        while self.kept and (len(self.kept) >= _MOST_KEPT or size + sum(each.size for each in self.kept) > room):
            del self.kept[least_needed([each.step for each in self.kept], step)]
        # At multiples of a power of two, so that ranks whose shards differ in size still have snapshots in common.
        apart = max(_FEWEST_UPDATES_APART, 1 << (self.are_in_step * size // _BYTES_AN_UPDATE).bit_length())
        self._due_at_update = updates + apart - self.are_in_step * updates % apart
        if size > room:
            self._paused_until = began + _NO_ROOM_PAUSE_SECONDS
            self._note(
                "snapshots", f"Free memory was too short for a snapshot of {size / 1e6:,.0f} MB, so none was kept."
            )
            return None
        state.copy_to_host()
        self.kept.append(Snapshot(step, updates, state, size))
        self._seconds_spent += time.monotonic() - began + state.device_seconds
        return self.kept[-1]

    def before(self, step: int, further: int = 0) -> Snapshot | None:
        """The latest that is no later than the step, or one that many older still."""
        earlier = [each for each in self.kept if each.step <= step]
        return earlier[max(0, len(earlier) - 1 - further)] if earlier else None

    def went_back_to(self, snapshot: Snapshot, step: int, updates: int) -> None:
        """That step will begin in its state."""
        self.kept = [*(each for each in self.kept if each.step < snapshot.step), snapshot._replace(step=step)]
        self._due_at_update = updates + _FEWEST_UPDATES_APART

    def forget(self) -> None:
        """Other weights are trained from now on."""
        self.kept, self._due_at_update = [], 0


def least_needed(steps: list[int], now: int) -> int:
    """The place of the one to drop: where the gap that it leaves is smallest for its age. The oldest goes last."""
    edges = [*steps, now]
    inner = range(1, len(steps))
    if steps[0] < now - 4 * (now - edges[1]) - 4096 or not inner:
        return 0
    return min(inner, key=lambda at: (edges[at + 1] - edges[at - 1]) / (now - edges[at] + 1))
