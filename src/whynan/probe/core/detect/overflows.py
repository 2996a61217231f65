"""When skipped updates are more than a loss scale that is too high. A healthy run must get no replay for them."""

from __future__ import annotations

# A scaler that starts at 2**32 and halves needs that many skips. The script's own may not show its scale.
_LONGEST_ROUTINE_STREAK = 40
# A scaler may wait for a few overflows before it lowers its scale.
_LONGEST_STREAK_AT_ONE_SCALE = 8
_DEEPEST_ROUTINE_FALL = 2.0**10


class Overflows:
    def __init__(self) -> None:
        # Updates skipped since the last one that was made.
        self.streak = 0
        self._scale: float | None = None
        self._streak_at_scale = 0
        self._sound_scale = 0.0
        self._tested_at: int | None = None

    def updated(self, scale: float | None) -> None:
        self.streak = self._streak_at_scale = 0
        self._sound_scale, self._tested_at = max(self._sound_scale, scale or 0.0), None

    def skipped(self) -> None:
        self.streak += 1

    def is_suspicious(self, scale: float | None) -> bool:
        """Called for each pass with bad gradients. True at most once each time that the streak doubles."""
        if scale != self._scale:
            self._scale, self._streak_at_scale = scale, self.streak
        if self._tested_at is not None and self.streak < 2 * self._tested_at + 2:
            return False
        is_long = self.streak >= _LONGEST_ROUTINE_STREAK
        is_stuck = scale is not None and self.streak - self._streak_at_scale >= _LONGEST_STREAK_AT_ONE_SCALE
        has_sunk = scale is not None and (scale <= 1 or scale * _DEEPEST_ROUTINE_FALL <= self._sound_scale)
        if is_long or is_stuck or has_sunk:
            self._tested_at = self.streak
            self._sound_scale = 0.0
        return is_long or is_stuck or has_sunk

    def is_hopeless(self, scale: float | None) -> bool:
        """For a step that cannot be replayed: no scale is left to try, or nothing has been learned for too long."""
        return (scale is not None and scale <= 1 and self.streak > 0) or self.streak >= _LONGEST_ROUTINE_STREAK
