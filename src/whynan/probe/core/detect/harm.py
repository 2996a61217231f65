"""When a NaN or Inf is harmful, for every framework. The table in docs/reference/run.md is its specification."""

from __future__ import annotations

import math
from enum import Enum
from typing import NamedTuple

BAD_GRADIENT = "a gradient was not finite"
# A scaler that starts at 2**32 and halves needs that many skips. The script's own may not show its scale.
LONGEST_ROUTINE_STREAK = 40
# A scaler may wait for a few overflows before it lowers its scale.
_LONGEST_STREAK_AT_ONE_SCALE = 8
_DEEPEST_ROUTINE_FALL = 2.0**10


class Observation(NamedTuple):
    """What an adapter saw of one backward pass. A norm is finite exactly when its tensors are."""

    loss: float | None
    gradient_norm: float | None
    loss_scale: float | None = None
    # After the step's own update. None if the update comes later.
    weights_finite: bool | None = None
    # A running statistic that the step left not finite.
    bad_buffer: str | None = None
    # The adapter will be able to tell whether an update takes these gradients, and can wait for that.
    can_wait: bool = True
    # It can replay the step at a tiny loss scale.
    can_retest: bool = False
    # Other ranks had a share in the gradients.
    is_reduced: bool = False

    @property
    def gradients_finite(self) -> bool:
        return math.isfinite(self.gradient_norm or 0)


class Action(Enum):
    OK = "nothing is wrong"
    SKIP = "the bad gradients are being thrown away"
    HOLD = "keep the step, in case an update takes its gradients"
    RETEST = "replay it at a tiny loss scale"
    REPORT = "it is a finding"


class Decision(NamedTuple):
    action: Action
    phase: str = "backward"
    what: str = BAD_GRADIENT


_OK = Decision(Action.OK)


class HarmPolicy:
    """An overflow is routine while its update is skipped and the run goes on. A healthy run gets no replay for it."""

    def __init__(self) -> None:
        # Updates skipped since the last one that was made.
        self.streak = 0
        self.scale: float | None = None
        self._streak_at_scale = 0
        self._highest_working_scale = 0.0
        self._retested_at: int | None = None
        self._can_replay = True

    def after_backward(self, seen: Observation) -> Decision:
        if seen.loss_scale != self.scale:
            self.scale, self._streak_at_scale = seen.loss_scale, self.streak
        if not math.isfinite(seen.loss or 0):
            return Decision(Action.REPORT, "forward", f"the loss was {seen.loss}")
        if seen.gradients_finite and seen.weights_finite is False:
            culprit = "step" if seen.gradient_norm is None else "update"
            return Decision(Action.REPORT, "update", f"the {culprit} left a weight that is not finite")
        if seen.gradients_finite:
            bad_buffer = f"the buffer {seen.bad_buffer} was not finite"
            return Decision(Action.REPORT, "forward", bad_buffer) if seen.bad_buffer else _OK
        if seen.weights_finite is False or not (seen.loss_scale or seen.can_wait or seen.weights_finite):
            return Decision(Action.REPORT)
        return Decision(Action.RETEST) if seen.can_retest and self._is_retest_due() else self._without_proof(seen)

    def after_retest(self, seen: Observation, fails: bool | None) -> Decision:
        """`fails` is None if the step could not be replayed."""
        self._can_replay = fails is not None
        return Decision(Action.REPORT) if fails else self._without_proof(seen)

    def wants_retest_at_exit(self) -> bool:
        """The script has ended amid overflows. A replay can no longer disturb it."""
        return bool(self.scale and self.streak)

    def update_made(self) -> None:
        self.streak = self._streak_at_scale = 0
        self._highest_working_scale, self._retested_at = max(self._highest_working_scale, self.scale or 0.0), None

    def update_skipped(self) -> None:
        self.streak += 1

    def _is_retest_due(self) -> bool:
        """At most once each time that the streak doubles."""
        if self._retested_at is not None and self.streak < 2 * self._retested_at + 2:
            return False
        scale = self.scale
        is_stuck = scale is not None and self.streak - self._streak_at_scale >= _LONGEST_STREAK_AT_ONE_SCALE
        has_sunk = scale is not None and (scale <= 1 or scale * _DEEPEST_ROUTINE_FALL <= self._highest_working_scale)
        is_due = is_stuck or has_sunk or self.streak >= LONGEST_ROUTINE_STREAK
        if is_due:
            self._retested_at, self._highest_working_scale = self.streak, 0.0
        return is_due

    def _without_proof(self, seen: Observation) -> Decision:
        # No replay on one rank shows a bad link. A scale that has come down to 1 has tried all the others.
        is_untestable = seen.is_reduced or not (seen.can_retest and self._can_replay)
        if self.streak >= LONGEST_ROUTINE_STREAK or (is_untestable and (seen.loss_scale or math.inf) <= 1):
            skipped = f", and the last {self.streak:,} updates were all skipped" * (self.streak > 1)
            return Decision(Action.REPORT, what=BAD_GRADIENT + skipped)
        return Decision(
            Action.SKIP if seen.weights_finite or (seen.loss_scale and not seen.can_retest) else Action.HOLD
        )
