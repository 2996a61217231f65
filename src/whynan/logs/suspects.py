"""Which causes fit a finding. A log allows no experiment, so these are ranked suspicions and never proof."""

from collections.abc import Iterator
from dataclasses import dataclass

from whynan.logs.fields import Line
from whynan.logs.findings import Finding
from whynan.logs.parser import Parser

_NEAR_ZERO_RATE = 1e-6
_HIGH_RATE = 0.1


@dataclass
class Clue:
    cause: str
    weight: int  # orders the suspects; it is no probability
    because: str
    lines: tuple[Line | None, ...] = ()


class Evidence:
    def __init__(self, parser: Parser, finding: Finding) -> None:
        self.parser, self.finding, self.onset = parser, finding, finding.onset
        self.seen = parser.signs.seen
        self.half = self.seen.get("half") or parser.signs.scaler.last or parser.history.scaled
        off, used = self.seen.get("half_off"), self.seen.get("tensor_cores")
        self.half_off = off if not self.half and not (used and used.number < finding.line.number) else None
        last = [abs(point.value) for point in self.onset.before[-10:]]
        has_grown = self.onset.growth() or self.onset.gradient_growth() or finding.kind in ("explosion", "spike")
        self.was_flat = len(last) >= 2 and max(last[len(last) // 2 :]) <= 1.5 * max(last[: len(last) // 2])
        self.was_flat &= not has_grown
        self.rate_near_zero = self.onset.rate is not None and self.onset.rate < _NEAR_ZERO_RATE

    def clues(self) -> list[Clue]:
        found = [*self._growth(), *self._card(), *self._precision(), *self._terms(), *self._timing()]
        excluded = {clue.cause for clue in self.ruled_out()}
        return [clue for clue in found if clue.cause not in excluded]

    def ruled_out(self) -> Iterator[Clue]:
        step = self.onset.reading.step
        if self.was_flat and self.rate_near_zero:
            because = "The loss was flat and the learning rate near zero."
            yield Clue("divergence", 0, because, tuple(point.reading.line for point in self.onset.before[-2:]))
        elif self.finding.pattern == "from_start" and step == 0 and not self.onset.reading.counts_epochs:
            yield Clue("divergence", 0, "It failed on the first step, before any update.", (self.finding.line,))
        if self.half_off:
            yield Clue("precision", 0, "fp16 was still off.", (self.half_off,))

    def _growth(self) -> Iterator[Clue]:
        onset, line = self.onset, self.finding.line
        rate = f" at a learning rate of {onset.rate:g}" if onset.rate else ""
        for name, rise, weight in (("loss", onset.growth(), 90), ("gradient norm", onset.gradient_growth(), 80)):
            if rise:
                because = f"The {name} grew from {rise[0].value:.4g} to {rise[1].value:.4g}{rate}."
                yield Clue("divergence", weight, because, (rise[0].reading.line, rise[1].reading.line))
        last = onset.before[-1].reading.line if onset.before else None
        if self.finding.kind == "explosion":
            yield Clue("divergence", 90, f"The loss rose by orders of magnitude{rate}, and stayed up.", (last, line))
        elif spike := self.parser.history.exploded.first:
            because = "One step's loss was huge, as on a degenerate sample."
            if self.parser.history.exploded.recovery:
                yield Clue("data", 62, because, (spike.reading.line,))
            yield Clue("divergence", 50, "The loss jumped by orders of magnitude.", (spike.reading.line,))
        if onset.rate is not None and onset.rate >= _HIGH_RATE and not self.was_flat:
            yield Clue("divergence", 65, f"A learning rate of {onset.rate:g} can blow up in a few steps.", (line,))
        elif not self.was_flat and self.finding.kind in ("loss", "abort") and not self.finding.recovery:
            yield Clue("divergence", 38, "The loss may have grown in steps that the log does not show.", (line,))

    def _card(self) -> Iterator[Clue]:
        if error := self.seen.get("card_error"):
            yield Clue("hardware", 85, "The driver reported an error of the card.", (error,))
        mid_batch = self.parser.darknet.mid_batch
        is_calm = self.was_flat and self.rate_near_zero
        if mid_batch and mid_batch.broken_lines >= 2 and not self.onset.growth():
            because = "The NaN began between two updates: the same weights gave numbers, then NaN on every image."
            weight = 45 + 25 * is_calm + 10 * bool(self.half_off)
            yield Clue("hardware", weight, because, (mid_batch.sound, mid_batch.broken))
        elif is_calm and self.finding.kind == "loss":
            because = "The weights had hardly moved, yet the result changed from finite to NaN."
            yield Clue("hardware", 42, because, (self.finding.line,))

    def _precision(self) -> Iterator[Clue]:
        kind, line = self.finding.kind, self.finding.line
        if kind == "scale":
            because = "No loss scale keeps the fp16 gradients finite, as when the forward pass itself overflows."
            yield Clue("precision", 75, because, (self.parser.signs.scaler.first, line))
        elif kind == "held_out":
            yield Clue("precision", 56, "Validation often runs in fp16, with no loss scaler to skip a step.", (line,))
        elif self.half and kind not in ("no_labels", "explosion", "spike"):
            yield Clue("precision", 60, "The run uses fp16, which overflows above 65,504.", (self.half,))
        elif kind in ("zero", "vanished", "gradient"):
            yield Clue("precision", 54, "This is common in fp16 and bf16. The log does not give the dtype.", (line,))

    def _terms(self) -> Iterator[Clue]:
        reading, line = self.onset.reading, self.finding.line
        terms = [name for name in reading.losses if name != reading.total_name()]
        broken = [name for name in reading.broken_losses() if name in terms]
        if broken and len(broken) < len(terms):
            names = ", ".join(broken)
            yield Clue("math", 58, f"Only {names} broke at first: look for a log, a root or a division there.", (line,))
            yield Clue("data", 57, f"A degenerate target, such as an empty box, would break only {names}.", (line,))
        if self.finding.kind == "gradient" or self.parser.history.gradient_lead:
            because = "The gradients broke while the loss was finite, as at a root or a norm of zero."
            yield Clue("math", 52, because, (line,))
        if labels := self.seen.get("bad_labels"):
            yield Clue("data", 64, "The trainer complained about its labels.", (labels,))

    def _timing(self) -> Iterator[Clue]:
        finding, line = self.finding, self.finding.line
        devices = self.seen.get("several_devices")
        if finding.kind == "no_labels":
            yield Clue("data", 90, "The label files are missing, empty or not where Darknet looks.", (line,))
        elif finding.kind == "held_out":
            yield Clue("state", 46, "Running statistics, as in batch norm, are used only in validation.", (line,))
            yield Clue("data", 44, "The validation set may hold a bad sample.", (line,))
        elif finding.kind == "zero":
            yield Clue("data", 48, "A batch whose labels are all ignored has a loss of 0/0.", (line,))
        elif finding.pattern == "from_start":
            if devices:
                yield Clue("distributed", 66, "It failed at once, on several devices.", (devices, line))
            if checkpoint := self.seen.get("checkpoint"):
                yield Clue("state", 44, "The weights that were loaded may be broken already.", (checkpoint,))
            yield Clue("data", 50, "It was bad from the first line, as with a NaN in the inputs or labels.", (line,))
            yield Clue("backend", 48, "A build that does not suit the card fails from the first step.", (line,))
        elif finding.pattern == "intermittent":
            lines = (line, finding.recovery.line if finding.recovery else None)
            yield Clue("data", 55, "The loss comes back, so the weights survive and only some batches fail.", lines)
            yield Clue("backend", 43, "A faulty kernel can fail on some steps and not on others.", lines)
            yield Clue("hardware", 30, "So can a faulty card.", lines)
        elif finding.pattern == "sudden_permanent":
            lines = (line, self.onset.before[-1].reading.line if self.onset.before else None)
            yield Clue("data", 41, "One bad sample can ruin the weights with no warning.", lines)
            yield Clue("math", 40, "So can one log, root or division that meets a zero.", lines)
        if devices and finding.pattern != "from_start":
            yield Clue("distributed", 25, "The run uses several devices, and one can corrupt the rest.", (devices,))
