"""The course of a run, in constant memory."""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import median

from whynan.logs.fields import Line, Reading
from whynan.logs.gaps import Blanks, Schedule
from whynan.logs.trouble import Onset, Point, Trouble, same_step

_RECENT = 100
_CURVE_POINTS = 120
_EXPLOSION = 1000
_CAFFE_CLAMP = 87.3365  # -log(FLT_MIN), where Caffe's softmax loss stops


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
        self.stray = Trouble()  # a NaN beside the losses
        self.reported, self.skipped = Trouble(), Trouble()  # by the trainer, in words
        self.is_loss_reported = False
        self.silent = Trouble()  # steps that go on with no loss printed
        self.blanks, self.schedule = Blanks(), Schedule()
        self.gradient_lead: Onset | None = None  # the gradients were already bad when the loss broke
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
        self._stray_names: set[str] = set()
        self._steps_at_report = 0

    def troubles(self) -> tuple[Trouble, ...]:
        of_values = self.loss, self.gradient, self.held_out, self.zero, self.exploded, self.clamped
        return *of_values, self.vanished, self.stray, self.reported

    def onset(self, reading: Reading) -> Onset:
        return Onset(reading, list(self.recent), list(self._gradients), self.rate, self._start)

    def add(self, reading: Reading) -> None:
        if reading.rate is not None:
            self.rate = reading.rate
        if reading.scale not in (None, 1):
            self.scaled = self.scaled or reading.line
        if self._is_validation_row(reading):
            reading.losses = {}
        self.blanks.add(reading, self.onset)
        self.add_strays(reading)
        if reading.held_out:
            self._add_held_out(reading)
        if reading.losses or reading.fault or reading.lost_its_loss:
            self._add_step(reading)
        if reading.counts_nans and not reading.fault:
            self.add_report(reading, is_of_loss=False)
        if reading.gradient is not None:
            self._note(self.gradient, reading, not math.isfinite(reading.gradient))
            if math.isfinite(reading.gradient):
                self._gradients.append(Point(reading, reading.gradient))

    def add_strays(self, reading: Reading) -> None:
        if reading.strays:
            self._stray_names = set(reading.strays)
            self._note(self.stray, reading, True)
        elif self._stray_names & reading.filled if self._stray_names else reading.filled:
            self._note(self.stray, reading, False)

    def add_report(self, reading: Reading, is_of_loss: bool) -> None:
        """The trainer's word that it met a NaN."""
        self.is_loss_reported |= is_of_loss
        self._steps_at_report = self.steps
        self._note(self.reported, reading, True)

    def add_skip(self, reading: Reading) -> None:
        if self.steps:  # a loss scaler skips the first steps
            self._note(self.skipped, reading, True)

    def add_silence(self, reading: Reading) -> None:
        self._note(self.silent, reading, True)

    def _is_validation_row(self, reading: Reading) -> bool:
        """A step's second row, where the training and validation columns have swapped their NaN placeholders."""
        last = self.last
        if not (last and last.held_out and reading.held_out and same_step(reading, last)) or last.broken_losses():
            return False
        placeholders = *last.held_out.values(), *reading.losses.values()
        return all(map(math.isnan, placeholders)) and all(map(math.isfinite, reading.held_out.values()))

    def _add_held_out(self, reading: Reading) -> None:
        finite = [math.isfinite(value) for value in reading.held_out.values()]
        if any(finite) and self.schedule.evaluated(self.held_out.last):
            self.held_out = Trouble()
        if any(finite) or not self.schedule.is_placeholder(reading):
            self._note(self.held_out, reading, not all(finite))

    def _add_step(self, reading: Reading) -> None:
        is_new = not same_step(reading, self.last)
        if is_new and self.steps == 1 and self.last and reading.step is not None and self.last.step is not None:
            self.interval = reading.step - self.last.step
        self.steps += is_new
        self.first, self.last = self.first or reading, reading
        self.silent.sound(reading)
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
        if is_sound:
            self._note_going_on(reading)
        if is_new or broken:
            self.curve.add(reading.step, value, value is None and bool(self.loss.run or self.vanished.run))

    def _note_going_on(self, reading: Reading) -> None:
        self._note(self.skipped, reading, False)
        # A trainer that gives up may still print its last sound losses.
        last = self.reported.last
        is_later = last and last.step is not None and (reading.step or 0) > last.step
        if (is_later or self.steps > self._steps_at_report + 1) and not reading.counts_nans:
            self._note(self.reported, reading, False)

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
        bad_gradient = reading.gradient is not None and not math.isfinite(reading.gradient)
        if "reward" in reading.filled and reading.gradient is not None and not bad_gradient:
            return False  # a policy's loss, as in GRPO, is 0 by construction while its gradient is not
        if not self.recent:
            return reading.hides_nan or not any(reading.losses.values())
        last = [abs(point.value) for point in list(self.recent)[-3:]]
        return bad_gradient or median(last) > 0.05 or min(last) > max(10 * _printed_unit(last), 0.001)

    def _note(self, trouble: Trouble, reading: Reading, is_bad: bool) -> None:
        trouble.note(reading, is_bad, self.onset)


def _printed_unit(values: list[float]) -> float:
    """The last decimal place that these were printed to."""
    return 10.0 ** -next((places for places in range(8) if all(round(each, places) == each for each in values)), 8)
