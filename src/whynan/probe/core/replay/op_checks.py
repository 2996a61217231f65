"""When one op's result counts as wrong, and how often it is run to find out. Adapters supply the numbers."""

from __future__ import annotations

import math
import time
from typing import Any, Callable

from ..trace.graph import Op

# Beyond this, the step has blown up, and what a kernel makes of such values says little about it.
WELL_SCALED = 1e8
# How many times the noise that rounding explains a result must be off by, to be called wrong.
_MARGIN = 16
_FEWEST_RUNS, _MOST_RUNS, _OP_CHECK_SECONDS = 5, 200, 2.0
_MOST_REPEATS_IN_A_REPLAY = 16
# Their results are unique only up to sign or order, so only their finiteness can be compared.
_NOT_UNIQUE = ("svd", "eig", "qr", "linalg_lu", "ldl", "lstsq", "topk")


def tolerance(kind: str, size: float, noise: float, terms: float, rounding: float, tiny: float) -> float:
    """`noise` is measured: the CPU's own error, plus the effect of shaking the inputs' last bits."""
    if any(part in kind for part in _NOT_UNIQUE):
        return math.inf
    summing = 2.0**-23 * math.sqrt(max(terms, 1)) * size
    # Accelerators flush subnormal numbers to zero.
    return _MARGIN * (noise + summing) + 4 * rounding * size + tiny


def objection(not_finite: int, count: int, error: float, size: float, allowed: float, largest: float) -> str | None:
    if not_finite:
        # Beside the dtype's limit, or on a hopeless problem, which side overflows is luck.
        is_luck = size + allowed > largest or (allowed > 10 * _MARGIN * size > 0)
        return f"{not_finite} of {count} values are not finite" if allowed == math.inf or not is_luck else None
    return f"off by {error:.3g}, where rounding explains {allowed:.3g}" if error > allowed else None


def objections(first: str | None, run: Callable[[], str | None], deadline: float, keep_trying: int) -> list[str | None]:
    """Runs that are all sound end the trial after `keep_trying` of them."""
    found = [first]
    until = deadline if keep_trying > _MOST_RUNS else min(deadline, time.monotonic() + _OP_CHECK_SECONDS)
    while len(found) < (_MOST_RUNS if any(found) else keep_trying):
        if len(found) >= _FEWEST_RUNS and time.monotonic() > until:
            break
        found.append(run())
    return found


def find_flaky_op(
    replay_repeating: Callable[[int], Op | None], seconds: float, most_repeats: int
) -> tuple[Op | None, int]:
    until, op, repeats = time.monotonic() + seconds, None, 0
    while op is None and repeats < most_repeats and (not repeats or time.monotonic() < until):
        # Tracing costs more than a small kernel does, so later replays run each op more often.
        times = min(max(repeats, 1), _MOST_REPEATS_IN_A_REPLAY)
        repeats += times
        op = replay_repeating(times)
    return op, repeats


class AuditSchedule:
    """Every op is checked for half of the time, and after that only those whose shapes are new."""

    def __init__(self, seconds: float, only: str | None = None) -> None:
        """With `only`, ops of other names are passed over."""
        self._only = only
        self.checked = 0
        self.unchecked: dict[str, None] = {}
        self._thorough_until = time.monotonic() + seconds / 2
        self._until = time.monotonic() + seconds
        self._met: set[Any] = set()

    def has_time_for(self, seconds: float) -> bool:
        return time.monotonic() + seconds <= self._until

    def admit(self, signature: Any) -> tuple[bool, bool]:
        """Whether to check this op, and whether it is the first of its kind."""
        is_new, now = signature not in self._met, time.monotonic()
        self._met.add(signature)
        if now > self._until and is_new:
            self.unchecked["the rest, for lack of time"] = None
        return now <= self._until and (is_new or now <= self._thorough_until), is_new
