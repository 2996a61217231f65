"""When to ask whether bad gradients are only a loss scale that is too high. Asking costs a replay."""

from __future__ import annotations

# A scaler that starts at 2**16 and halves needs up to 16 skips; a script may have such logic of its own.
_LONGEST_ROUTINE_STREAK = 16
_FREE_TESTS = 4
_STEPS_PER_FURTHER_TEST = 100


class Overflows:
    def __init__(self) -> None:
        self._streak = 0
        self._tests = 0

    def end_streak(self) -> None:
        self._streak = 0

    def is_worth_testing(self, step: int, under_scaler: bool) -> bool:
        self._streak += 1
        is_power_of_two = self._streak & (self._streak - 1) == 0
        if is_power_of_two and self._streak >= _LONGEST_ROUTINE_STREAK:
            return True
        if under_scaler and self._streak == 1 and self._tests < _FREE_TESTS + step // _STEPS_PER_FURTHER_TEST:
            self._tests += 1
            return True
        return False
