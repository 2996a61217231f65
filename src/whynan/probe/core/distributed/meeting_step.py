"""Bring all ranks to a stop at one later step, for a fault that only one of them has seen."""

from __future__ import annotations

from .channel import RankChannel, RankTimeout

# Every rank asks the store once in so many passes.
_PASSES_APART = 8


class Appointment:
    """Counts the passes that reduce gradients. No rank ends the next one before the caller has begun it."""

    def __init__(self) -> None:
        self._passes = 0
        self.is_awaited = False

    def call(self, channel: RankChannel) -> bool:
        """Whether the ranks will meet. The first call holds for all."""
        if not self._passes:
            return False
        try:
            channel.put_first("appointment", [(self._passes // _PASSES_APART + 1) * _PASSES_APART, channel.rank])
        except RankTimeout:
            return False
        self.is_awaited = True
        return True

    def count_pass(self, channel: RankChannel) -> int | None:
        """The rank that called, if the ranks meet now."""
        self._passes += 1
        if self._passes % _PASSES_APART:
            return None
        try:
            at, caller = channel.read("appointment") or (0, None)
        except RankTimeout:
            at, caller = 0, None
        self.is_awaited = at > self._passes
        return caller if at == self._passes else None
