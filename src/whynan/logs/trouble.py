"""One kind of bad reading: where it began, what led up to it, and whether it went away."""

from collections.abc import Callable
from dataclasses import dataclass

from whynan.logs.fields import Reading

_GROWTH = 10


@dataclass(frozen=True)
class Point:
    reading: Reading
    value: float


@dataclass
class Onset:
    """A reading at which something went wrong, with what led up to it."""

    reading: Reading
    before: list[Point]
    gradients: list[Point]
    rate: float | None
    start: Point | None

    def growth(self) -> tuple[Point, Point] | None:
        rise = _rise(self.before, _GROWTH)
        if not rise and self.start and self.before and self.before[-1].value > _GROWTH**2 * abs(self.start.value):
            return self.start, self.before[-1]
        return rise

    def gradient_growth(self) -> tuple[Point, Point] | None:
        return _rise(self.gradients, _GROWTH**2)


def _rise(points: list[Point], factor: float) -> tuple[Point, Point] | None:
    """A usual point and a late one far above it, and above the noise of the earlier ones."""
    if len(points) < 2:
        return None
    earlier = sorted(points[: len(points) // 2], key=lambda point: abs(point.value))
    usual = earlier[len(earlier) // 2]
    peak = max(points[max(len(points) // 2, len(points) - 3) :], key=lambda point: abs(point.value))
    last = [point.value for point in points[-4:]]
    if len(last) == 4 and last == sorted(set(last)):
        factor /= 2.5  # a steady climb needs less height
    is_far = abs(peak.value) > max(factor * abs(usual.value), 2 * abs(earlier[-1].value))
    return (usual, peak) if usual.value and is_far else None


@dataclass
class Trouble:
    """One kind of bad reading: when it began, and whether it went away."""

    first: Onset | None = None
    current: Onset | None = None  # where the present unbroken run began
    last: Reading | None = None
    run: int = 0
    longest_ended_run: int = 0
    count: int = 0
    sound_before: int = 0
    recovery: Reading | None = None

    def sound(self, reading: Reading) -> None:
        if self.first is None:
            self.sound_before += 1
        elif self.run:
            self.recovery = self.recovery or reading
            self.longest_ended_run = max(self.longest_ended_run, self.run)
            self.run, self.current = 0, None

    def note(self, reading: Reading, is_bad: bool, onset: Callable[[Reading], Onset]) -> None:
        if not is_bad:
            # Another rank's sound line of the same step is no recovery.
            if not self.run or reading.redrawn or not same_step(reading, self.last):
                self.sound(reading)
        elif not self.run or not same_step(reading, self.last):
            self.current = self.current or onset(reading)
            self.first = self.first or self.current
            self.run += 1
            self.count += 1
            self.last = reading


def same_step(one: Reading, other: Reading | None) -> bool:
    return other is not None and one.step is not None and (one.step, one.epoch) == (other.step, other.epoch)
