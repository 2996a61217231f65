"""The course of a run, in constant memory."""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import median

from whynan.logs.fields import Line, Reading

_RECENT = 100
_CURVE_POINTS = 120
_GROWTH = 10
_EXPLOSION = 1000
_CAFFE_CLAMP = 87.3365  # -log(FLT_MIN), where Caffe's softmax loss stops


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


@dataclass
class Curve:
    """The highest loss of each stretch. Stretches double in length as the log grows."""

    points: list[tuple[int | None, float | None, bool]] = field(default_factory=list)
    stretch: int = 1
    filled: int = 0

    def add(self, step: int | None, loss: float | None, is_bad: bool) -> None:
        self.points.append((step, loss, is_bad))
        if self.filled:
            self.points[-2:] = [self._joined(*self.points[-2:])]
        self.filled = (self.filled + 1) % self.stretch
        if not self.filled and len(self.points) == _CURVE_POINTS:
            self.points = [self._joined(*self.points[at : at + 2]) for at in range(0, _CURVE_POINTS, 2)]
            self.stretch *= 2

    @staticmethod
    def _joined(*two: tuple[int | None, float | None, bool]) -> tuple[int | None, float | None, bool]:
        (step, one, one_bad), (_, other, other_bad) = two
        return step, other if one is None else one if other is None else max(one, other), one_bad or other_bad


class History:
    def __init__(self) -> None:
        self.steps = 0
        self.loss, self.gradient, self.held_out = Trouble(), Trouble(), Trouble()
        self.zero, self.vanished, self.exploded, self.clamped = Trouble(), Trouble(), Trouble(), Trouble()
        self.blank = Trouble()
        self.gradient_lead: Onset | None = None  # the gradients were already bad when the loss broke
        self.abort: Onset | None = None
        self.curve = Curve()
        self.name: str | None = None
        self.first: Reading | None = None
        self.last: Reading | None = None
        self.interval: int | None = None
        self.rate: float | None = None
        self.scaled: Line | None = None
        self.recent: deque[Point] = deque(maxlen=_RECENT)
        self._gradients: deque[Point] = deque(maxlen=_RECENT)
        self._start: Point | None = None
        self._broken_names: set[str] = set()

    def troubles(self) -> tuple[Trouble, ...]:
        return self.loss, self.gradient, self.held_out, self.zero, self.vanished, self.exploded, self.clamped

    def onset(self, reading: Reading) -> Onset:
        return Onset(reading, list(self.recent), list(self._gradients), self.rate, self._start)

    def add(self, reading: Reading) -> None:
        if reading.rate is not None:
            self.rate = reading.rate
        if reading.scale not in (None, 1):
            self.scaled = self.scaled or reading.line
        if reading.is_blank or reading.losses:
            self._note(self.blank, reading, reading.is_blank)
        if reading.held_out:
            self._note(self.held_out, reading, not all(map(math.isfinite, reading.held_out.values())))
        if reading.losses or reading.fault or reading.lost_its_loss:
            self._add_step(reading)
        if reading.gradient is not None:
            self._note(self.gradient, reading, not math.isfinite(reading.gradient))
            if math.isfinite(reading.gradient):
                self._gradients.append(Point(reading, reading.gradient))

    def _add_step(self, reading: Reading) -> None:
        is_new = not _same_step(reading, self.last)
        if is_new and self.steps == 1 and self.last and reading.step is not None and self.last.step is not None:
            self.interval = reading.step - self.last.step
        self.steps += is_new
        self.first, self.last = self.first or reading, reading
        self._note(self.vanished, reading, reading.lost_its_loss)
        broken = reading.broken_losses()
        value = self._followed_loss(reading)
        if broken or reading.fault:
            if self.loss.first is None and self.gradient.sound_before:
                self.gradient_lead = self.gradient.current
            self._broken_names = set(broken or reading.losses)
            self._note(self.loss, reading, True)
            value = None
        elif value is not None:
            self._add_finite(reading, value, is_new)
        is_sound = not broken and not reading.fault and reading.losses and not (self.exploded.run or self.zero.run)
        if is_sound and (not self.loss.run or not self._broken_names or self._broken_names & reading.losses.keys()):
            self._note(self.loss, reading, False)
        if is_new or broken:
            self.curve.add(reading.step, value, value is None and bool(self.loss.run or self.vanished.run))

    def _followed_loss(self, reading: Reading) -> float | None:
        """One series is followed, so that two losses of different sizes do not look like growth."""
        if self.name not in reading.losses and reading.losses:
            total = reading.total_name()
            if self.name is None or (total and len(self.recent) < 3):
                self.name, self._start = total or next(iter(reading.losses)), None
                self.recent.clear()
        return reading.losses.get(self.name or "")

    def _add_finite(self, reading: Reading, value: float, is_new: bool) -> None:
        start = abs(self._start.value) if self._start else math.inf
        self._note(self.exploded, reading, value > max(_EXPLOSION * start, 100) or -value > _EXPLOSION**2 * start)
        self._note(self.clamped, reading, value == _CAFFE_CLAMP)
        self._note(self.zero, reading, value == 0 and (self.zero.run > 0 or self._is_abrupt_zero(reading)))
        point = Point(reading, value)
        if value and self._start is None:
            self._start = point
        if not self.zero.run and (is_new or not self.recent or self.recent[-1].value != value):
            self.recent.append(point)

    def _is_abrupt_zero(self, reading: Reading) -> bool:
        """A loss that was learnt away passes through small values first."""
        if not self.recent:
            return reading.hides_nan
        bad_gradient = reading.gradient is not None and not math.isfinite(reading.gradient)
        return bad_gradient or median(abs(point.value) for point in list(self.recent)[-3:]) > 0.05

    def _note(self, trouble: Trouble, reading: Reading, is_bad: bool) -> None:
        if not is_bad:
            # Another rank's sound line of the same step is no recovery.
            if not trouble.run or reading.redrawn or not _same_step(reading, trouble.last):
                trouble.sound(reading)
        elif not trouble.run or not _same_step(reading, trouble.last):
            trouble.current = trouble.current or self.onset(reading)
            trouble.first = trouble.first or trouble.current
            trouble.run += 1
            trouble.count += 1
            trouble.last = reading


def _same_step(one: Reading, other: Reading | None) -> bool:
    return other is not None and one.step is not None and (one.step, one.epoch) == (other.step, other.epoch)
