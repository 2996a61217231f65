"""What went wrong in a log, where, and in which pattern."""

from collections.abc import Iterator
from dataclasses import dataclass

from whynan.logs.fields import TOTALS, Line, Reading
from whynan.logs.history import History
from whynan.logs.parser import Parser
from whynan.logs.trouble import Onset, Trouble

_START_UP_STEPS = 40  # a scale of 2**32 needs about twenty halvings


@dataclass
class Finding:
    kind: str
    status: str
    summary: str
    onset: Onset
    pattern: str | None = None
    recovery: Reading | None = None

    @property
    def line(self) -> Line:
        return self.onset.reading.fault or self.onset.reading.line


def is_fatal(parser: Parser) -> bool:
    history = parser.history
    loss = history.loss
    if parser.darknet.broken_run >= 200:
        return True
    if loss.current and loss.first and not (parser.placeholder and not history.recent):
        if loss.recovery:
            return loss.run >= max(50, 5 * loss.longest_ended_run)
        return loss.run >= (2 if loss.first.growth() else 5)
    if history.zero.run >= 5 and history.gradient.run >= 5:
        return True
    return history.vanished.run >= 5 and _has_stopped_scaling(history.vanished)


def find(parser: Parser) -> Finding | None:
    """The gravest thing that the log shows."""
    found = [*_nonfinite(parser), *_warnings(parser), *_doubts(parser.history)]
    return found[0] if found else None


def _nonfinite(parser: Parser) -> Iterator[Finding]:
    history = parser.history
    loss, zero, vanished = history.loss, history.zero, history.vanished
    if zero.current and history.gradient.current and not loss.first:
        onset = min(zero.current, history.gradient.current, key=lambda each: each.reading.line.number)
        summary = "The loss reads 0.0 while the gradients are not finite: the trainer prints a NaN loss as 0.0."
        yield Finding("zero", "nonfinite", summary, onset, _pattern(history, onset))
    if loss.first:
        onset = history.gradient_lead or loss.first
        summary = f"{'The gradients, then the loss,' if history.gradient_lead else 'The loss'} went NaN or infinite."
        yield Finding("loss", "nonfinite", summary, onset, _pattern(history, onset, loss), loss.recovery)
    if vanished.current and _has_stopped_scaling(vanished):
        summary = "The loss field is missing from the iteration lines: Megatron leaves it out when it is NaN."
        yield Finding("vanished", "nonfinite", summary, vanished.current, _pattern(history, vanished.current))
    if history.is_loss_reported and (first := history.reported.first):
        summary, pattern = "The trainer reported a NaN or an infinity.", _pattern(history, first, history.reported)
        yield Finding("abort", "nonfinite", summary, first, pattern, history.reported.recovery)
    if line := parser.signs.scaler.exhausted:
        summary = "The gradients overflowed at every loss scale, and the trainer gave up."
        yield Finding("scale", "nonfinite", summary, _scaler_onset(parser, line))


def _warnings(parser: Parser) -> Iterator[Finding]:
    history, darknet, scaler = parser.history, parser.darknet, parser.signs.scaler
    gradient, zero, held_out = history.gradient, history.zero, history.held_out
    if history.exploded.current:
        yield Finding("explosion", "warning", "The loss exploded, though it is still finite.", history.exploded.current)
    if history.clamped.current and history.clamped.run >= 2:
        summary = "The loss is stuck at 87.3365, which Caffe's softmax loss prints once the outputs have overflowed."
        yield Finding("explosion", "warning", summary, history.clamped.current)
    if zero.current and zero.run >= (2 if zero.current.reading.hides_nan else 5 if zero.recovery else 3):
        summary = "The loss is stuck at exactly 0.0, which is how some trainers print a NaN."
        yield Finding("zero", "warning", summary, zero.current, _pattern(history, zero.current))
    if scaler.collapsed and scaler.last:
        summary = f"The gradients keep overflowing, and the loss scale has fallen to {scaler.scale:g}."
        yield Finding("scale", "warning", summary, _scaler_onset(parser, scaler.last))
    if gradient.current and not _is_starting_up(parser, gradient):
        summary = "The gradient norm is not finite at the end of the log."
        yield Finding("gradient", "warning", summary, gradient.current, _pattern(history, gradient.current))
    elif gradient.first and gradient.count > max(history.steps / 4, gradient.longest_ended_run + 4):
        summary = "The gradient norm is often not finite, so many updates are skipped or harmful."
        yield Finding("gradient", "warning", summary, gradient.first, "intermittent", gradient.recovery)
    if history.vanished.current and history.vanished.run >= 3 and history.recent:
        summary = "The loss field has gone from the iteration lines, and the steps are being skipped."
        yield Finding("vanished", "warning", summary, history.vanished.current)
    if blanks := history.blanks.suspicious(TOTALS):
        onset, blank = min(blanks, key=lambda each: each[0].reading.line.number)
        summary = "A loss is empty, null or not a number, which is how pandas and many JSON writers save a NaN."
        yield Finding("blank", "warning", summary, onset, _pattern(history, onset, blank), blank.recovery)
    if held_out.first:
        summary = "The validation loss is not finite" + (", while the training loss is." if history.recent else ".")
        pattern = "intermittent" if held_out.recovery else "sudden_permanent" if held_out.sound_before else None
        pattern = pattern or ("from_start" if _is_first_step(history, held_out.first.reading) else None)
        yield Finding("held_out", "warning", summary, held_out.first, pattern, held_out.recovery)
    if history.exploded.first:
        summary = "The loss jumped more than a thousandfold, and came back."
        yield Finding("spike", "warning", summary, history.exploded.first, recovery=history.exploded.recovery)
    if darknet.stale_average:
        summary = "The running average is NaN, so an iteration before these lines had a NaN loss."
        yield Finding("earlier", "warning", summary, history.onset(Reading(darknet.stale_average)))
    if darknet.empty_head and not darknet.saw_objects and darknet.head_lines >= 12 and darknet.iterations >= 2:
        summary = "Every detection head reports count: 0, so no label is being used."
        yield Finding("no_labels", "warning", summary, history.onset(Reading(darknet.empty_head)))


def _doubts(history: History) -> Iterator[Finding]:
    """Every loss that was understood is finite, yet the log cannot be called healthy."""
    stray, reported, skipped = history.stray, history.reported, history.skipped
    if stray.first:
        name = stray.first.reading.strays[0]
        summary = f"A value of `{name}` is NaN or infinite. It may be a loss, or the running mean of one."
        pattern = _pattern(history, stray.first, stray)
        if not history.recent and stray.sound_before and not stray.recovery:
            pattern = "sudden_permanent"
        yield Finding("stray", "warning", summary, stray.first, pattern, stray.recovery)
    if reported.first:
        summary = "The trainer met a NaN, which may be in the loss."
        pattern = _pattern(history, reported.first, reported)
        yield Finding("abort", "warning", summary, reported.first, pattern, reported.recovery)
    if skipped.current and skipped.run >= 5:
        summary = "Every step is skipped from here on, and no loss is printed."
        yield Finding("vanished", "warning", summary, skipped.current, _pattern(history, skipped.current))
    elif skipped.first and skipped.count > max(history.steps / 2, 8):
        summary = "Many steps are skipped, as when the loss or the gradients are not finite."
        yield Finding("vanished", "warning", summary, skipped.first, "intermittent", skipped.recovery)
    silent = history.silent
    if silent.current and history.steps >= 3 and silent.run >= 2 * silent.longest_ended_run + 4:
        summary = "The steps go on, but the loss is no longer printed. Some scripts leave out a NaN."
        yield Finding("vanished", "warning", summary, silent.current, _pattern(history, silent.current))


def _scaler_onset(parser: Parser, line: Line) -> Onset:
    return parser.history.onset(Reading(line, parser.signs.scaler.first_step))


def _has_stopped_scaling(vanished: Trouble) -> bool:
    """While the scale is still falling, a step without a loss is only a skipped step."""
    return vanished.last is not None and (vanished.last.scale or 1) <= 1


def _is_starting_up(parser: Parser, gradient: Trouble) -> bool:
    last = gradient.last
    if last is None or gradient.sound_before or gradient.recovery or (last.step or 0) > _START_UP_STEPS:
        return False
    return (last.scale or parser.signs.scaler.scale or 0) > 128


def _pattern(history: History, onset: Onset, trouble: Trouble | None = None) -> str | None:
    """None when the log begins after the onset."""
    if trouble and trouble.recovery and not (onset.growth() and trouble.run > trouble.longest_ended_run):
        return "intermittent"
    if onset.before:
        return "growth_then_permanent" if onset.growth() else "sudden_permanent"
    return "from_start" if _is_first_step(history, onset.reading) else None


def _is_first_step(history: History, reading: Reading) -> bool:
    if reading.epoch is not None and reading.epoch > 1:
        return False
    if reading.step is None:
        return reading.epoch is not None or history.steps > 1
    if history.interval is None:
        return reading.step <= 1 or reading.epoch is not None
    return reading.step <= max(history.interval, 1)
