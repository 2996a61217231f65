"""Checks that wait for the next read from an accelerator, since each read empties its queue of kernels."""

from __future__ import annotations

from typing import Callable

from ..base.measure import Measurement, fetch

# What the waiting checks may keep alive on the device: batches, and the gradients of an update.
MOST_BYTES_HELD = 64 << 20


class LateChecks:
    def __init__(self) -> None:
        self._waiting: list[tuple[Measurement, Callable[[], None]]] = []
        self._bytes = 0
        self.has_backward_pass = False
        # The passes since the last update, and those of the two updates before.
        self._passes, self._earlier = 0, (0, 0)

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def has_room(self, size: int) -> bool:
        return self._bytes + size <= MOST_BYTES_HELD

    def add(self, measurement: Measurement, conclude: Callable[[], None], size: int, is_pass: bool) -> None:
        self._waiting.append((measurement, conclude))
        self._bytes, self.has_backward_pass = self._bytes + size, self.has_backward_pass or is_pass

    def settle(self, *others: Measurement) -> None:
        """One read serves them all, and the `others`. May raise the stop."""
        waiting, self._waiting, self._bytes, self.has_backward_pass = self._waiting, [], 0, False
        fetch([*(measurement for measurement, _ in waiting), *others])
        for _, conclude in waiting:
            conclude()

    def count_pass(self) -> bool:
        """Whether more are likely to come before the update, as they did the last two times."""
        self._passes += 1
        return self._passes < min(self._earlier)

    def count_update(self) -> None:
        if self._passes:
            self._passes, self._earlier = 0, (self._earlier[1], self._passes)
