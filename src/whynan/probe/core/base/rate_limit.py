"""Keep work that can recur to a share of the run's time."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator


class RateLimit:
    def __init__(self, share: float, free_uses: int = 1) -> None:
        self._share, self._free_uses = share, free_uses
        self._next_at = 0.0
        self.least_pause = 0.0

    @property
    def allows(self) -> bool:
        return self._free_uses > 0 or time.monotonic() >= self._next_at

    @contextlib.contextmanager
    def timing(self) -> Iterator[RateLimit]:
        began = time.monotonic()
        try:
            yield self
        finally:
            ended = time.monotonic()
            self._free_uses -= 1
            self._next_at = ended + max(self.least_pause, (ended - began) / self._share)
