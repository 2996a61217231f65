"""Lines to readings: which lines count, and which step each belongs to."""

import math
import re
from dataclasses import replace

from whynan.logs import doubts, signs
from whynan.logs.darknet import Darknet
from whynan.logs.fields import Line, Reading, is_held_out, losses_without_number, pairs, read_fields, words_of
from whynan.logs.history import History
from whynan.logs.numerals import unwrapped
from whynan.logs.records import as_member, flattened, shortened
from whynan.logs.tables import Table

_MOST_MEMBERS = 200
_COUNTER = re.compile(
    r"(?<![\d/.])(\d{1,12}) ?/ ?(\d{1,12}|unknown|\?)"
    r"(?: ?\[[\d=.>]| ?[━─]| - \d|\]| ?\(\d+%\)|:? loss| +[\d.]+(?:it/s|s/it)| [\d:]{7,9} •)"
    r"|(?<![\d.])(\d{1,12})(?:it|batch) \[|^\[\d{1,6}, {0,9}(\d{1,12})\]"
)
_UNNAMED_STEP = re.compile(
    r"^\[?(\d{1,9})(?:/\d+)?\]?[\s:,|-]+[\w/-]*loss|loss (?:at|on|for|after) (?:step|iter\w*|batch) (\d{1,12})"
    r"|^after (\d{1,12}) training step|(?<![\d.])(\d{1,12})(?:/ *\d+ batches|/\d+ \( *\d+%\)\]|batch:)"
)
_OPENING = re.compile(r".{0,200}?(?:step|iter|batch|epoch)")
_EPOCH_HEADING = re.compile(r"^[-=*\[ ]*epoch|[:\]|-] epoch \d+(?:/\d+)?$")
_METRIC_MEMBER = re.compile(r"""\b(?:key|tag|metric|name)['"]?(?:: ?|=)['"]([^'"]{1,60})['"]""")
_STARTS_AS_RECORD = re.compile(r"\W{0,3}(?:(?:epoch|step|iter\w*|batch)\W{0,3}\d|\d{2,4}[-/:]\d\d[-/:]|warning\b)")
_BRACKETED_EPOCH = re.compile(r"\[(\d{1,6})(?:/\d+)?\] ?\[ *\d|^\[(\d{1,6}), *\d+\]")
_HELD_OUT_LINE = re.compile(
    r"\| valid\w* \||valid on|test net output|epoch\((?:val|test)\)|\bvalidation loss at"
    r"|(?:^|\] |\| |- )(?:test|val|valid|validation|validating|eval|evaluating|testing)"
    r"(?: set| results?| epoch| dataloader \d)?:(?! *-?(?:\d+\.\d|nan\b|inf\b))"
    r"""|\b(?:split|phase|mode|stage)['"]? ?[:=] ?['"]?(?:val|valid|validation|eval|test|dev)\b"""
    r"|\[(?:val|valid|validation|eval|test)\]|\| (?:val|eval|test) +\|"
)
_SETTINGS = re.compile(r"namespace\(|hyperparameters|\bargs?:|^\$ |^python3? |\bdict\(| --[a-z]")
_PERSONAL = re.compile(
    r"\b(?:i(?:'m|'ve| am| [a-z]{3,})|my|we|you|your|but|why|how|please|anyone|when|because)\b(?![:=_])"
)
_FILLER = re.compile(r"\b(?:the|a|is|to|and|after|with|then|always|becomes?|goes|gets?|getting)\b(?![:=])")


class Parser:
    def __init__(self, series: str | None = None) -> None:
        self.history = History()
        self.darknet = Darknet()
        self.signs = signs.Signs()
        self.placeholder: Line | None = None  # a NaN that Lightning 1.x may show for a loss that it was never given
        self.table = Table(series)
        self._members: dict[str, Line] = {}
        self._announced_step: int | None = None  # by a progress bar or a line of its own
        self._epoch: float | None = None

    def read(self, number: int, text: str) -> None:
        whole = shortened(text).replace("\xa0", " ").replace("\0", "").lstrip("\ufeff").rstrip(" \b\a\ufeff")
        text = whole.lstrip("> \b\a")
        if (member := as_member(text)) is not None and len(self._members) < _MOST_MEMBERS:
            name = member.partition('":' if member[0] == '"' else ":")[0]
            if name in self._members:  # the next record has begun
                self._read_members()
            self._members[name] = Line(number, member)
            return
        if self._members:
            self._read_members()
        if text and not text.isspace():
            self._read_line(Line(number, text), len(whole) - len(text))

    def finish(self) -> None:
        if self._members:
            self._read_members()
        if reading := self.darknet.unfinished():
            self.history.add(reading)

    def skip(self) -> None:
        """Lines are left out here, so a record that is under way will not be completed."""
        self._members, self._announced_step = {}, None
        self.history.schedule.lose_count()

    def phase(self) -> tuple[object, ...]:
        """Changes when a familiar kind of line could come to mean something new."""
        troubles = self.history.troubles()
        states = [(bool(each.first), bool(each.recovery), bool(each.recovery) or each.run > 8) for each in troubles]
        return *states, self.signs.scaler.collapsed

    def _read_members(self) -> None:
        members, self._members = list(self._members.values()), {}
        self._read_line(Line(members[0].number, " ".join(member.text for member in members)))

    def _read_line(self, line: Line, indent: int = 0) -> None:
        lowered = flattened(unwrapped(line.text.lower()))
        if "avg" in lowered:
            if self.darknet.read_head(line, lowered):
                return
            if reading := self.darknet.read_iteration(line, lowered):
                self.history.add(reading)
                return
        if self.darknet.iterations and (lowered.startswith("loaded:") or "hours left=" in lowered):
            return
        reading = self.table.read_ultralytics_row(line, lowered) if "/" in lowered else None
        reading = reading or self.table.read_row(line, lowered, indent)
        if reading:
            self._place(reading, {}, lowered)
            self.history.add(reading)
        elif not self._read_named_numbers(line, lowered):
            self.table.read_header(lowered, indent)
            if not _PERSONAL.search(lowered) or "error: " in lowered:
                self.signs.read(line, lowered, self._announced_step)

    def _read_named_numbers(self, line: Line, lowered: str) -> bool:
        """Whether the line was a record of training."""
        named = pairs(lowered)
        if "value" in lowered and (metric := _METRIC_MEMBER.search(lowered)):
            named = [(metric[1] if name == "value" else name, text) for name, text in named]
        reading, counters = read_fields(line, named)
        is_abort = signs.is_abort(lowered)
        if "number of nan iterations" in lowered or "consumed samples" in lowered:
            reading.lost_its_loss = not reading.losses and not reading.held_out and "elapsed time" in lowered
            reading.fault = line if counters.get("nan_count") else None
        has_values = reading.losses or reading.held_out or reading.gradient is not None or reading.lost_its_loss
        is_numbered = reading.step is not None or reading.epoch is not None or "batch" in counters
        if (is_numbered or has_values or lowered[0] in '{"') and not _SETTINGS.search(lowered):
            reading.blanks = losses_without_number(lowered, reading.filled)
        if not has_values and not is_abort:
            self._read_without_loss(reading, counters, lowered, is_numbered)
            return False
        if reading.step is None and not _is_progress_bar(lowered) and (unnamed := _UNNAMED_STEP.search(lowered)):
            reading.step = int(unnamed[unnamed.lastindex or 0])
        if self._is_talk(reading, lowered, is_abort):
            if reading.broken_losses() or reading.fault:
                self._read_report(reading, counters, lowered, is_numbered)
            return False
        self._place(reading, counters, lowered)
        reading.counts_nans |= doubts.flags_nan(lowered)
        values = reading.losses | reading.held_out
        broken = {name for name, value in values.items() if not math.isfinite(value)}
        reading.strays = doubts.stray_names(lowered, broken | {name.replace("_", " ") for name in broken})
        if reading.losses and _HELD_OUT_LINE.search(lowered):
            reading.strays = [name for name in reading.strays if name in values]  # the rest are scores
            reading.held_out, reading.losses, reading.blanks = values, {}, []
        if "v_num" in lowered:
            self._drop_placeholder(reading)
        is_record = "'loss':" in lowered or '"loss":' in lowered
        reading.hides_nan = is_record and ("learning_rate" in lowered or "current_steps" in lowered)
        if is_abort and not reading.broken_losses():
            self.history.add_report(reading, is_of_loss=True)
            self._announced_step = reading.step  # the losses may follow on the next line
        else:
            self.history.add(reading)
            may_report = not broken and not reading.strays and not any("nan" in text for _, text in named)
            if may_report and doubts.report_in(lowered, False, True) in ("loss", "nan"):
                self._read_report(reading, counters, lowered, False)
        return not signs.is_overflow(lowered)

    def _read_without_loss(self, reading: Reading, counters: dict[str, float], lowered: str, is_numbered: bool) -> None:
        """A line may still stand for a step: with a guard's message, a blank loss, or names that are not known."""
        if self._read_report(reading, counters, lowered, is_numbered):
            return
        is_step = is_numbered or _is_progress_bar(lowered)
        if (is_step or reading.blanks) and not (_is_prose(lowered) or _SETTINGS.search(lowered)):
            if not _HELD_OUT_LINE.search(lowered):
                reading.strays = doubts.stray_names(lowered, set())
            if reading.blanks or reading.strays:
                self._place(reading, counters, lowered)
                self.history.add(reading)
                return
            self._note_silence(reading, counters, lowered)
            if reading.filled - counters.keys():
                self.history.add_strays(reading)
        self._note_progress(reading, counters, lowered)

    def _note_silence(self, reading: Reading, counters: dict[str, float], lowered: str) -> None:
        """A line that begins as the last loss's did, for a later step, and has no loss."""
        last = self.history.last
        if last is None or last.step is None or is_held_out(lowered):
            return
        count = reading.epoch if last.counts_epochs else counters.get("batch") if reading.step is None else reading.step
        if count is not None and count > last.step and _opening(lowered) == _opening(last.line.text.lower()):
            self.history.add_silence(replace(reading, step=int(count), counts_epochs=last.counts_epochs))

    def _read_report(self, reading: Reading, counters: dict[str, float], lowered: str, is_numbered: bool) -> bool:
        report = doubts.report_in(lowered, is_numbered, self.history.steps > 0)
        if not report or signs.is_source_code(lowered) or signs.is_overflow(lowered) or _SETTINGS.search(lowered):
            return False
        if _PERSONAL.search(lowered.replace("because", "")) and not _STARTS_AS_RECORD.match(lowered):
            return False
        self._place(reading, counters, lowered)
        if report == "skip":
            self.history.add_skip(reading)
        else:
            self.history.add_report(reading, is_of_loss=report == "loss")
        return True

    def _is_talk(self, reading: Reading, lowered: str, is_abort: bool) -> bool:
        """Settings, and the sentences that people write around a pasted log."""
        if is_abort:
            return bool(re.match(r"i |i'|my |we |when |why |how ", lowered))
        if reading.step is None and _SETTINGS.search(lowered):
            return True
        if len(reading.losses) > 1 or "|" in lowered or "{" in lowered:
            return False
        last = self.history.last
        if last and reading.broken_losses() and _wording(lowered) == _wording(last.line.text.lower()):
            return False  # the same print as before
        fillers = len(_FILLER.findall(lowered))
        is_numbered = reading.step is not None or reading.epoch is not None
        if _PERSONAL.search(lowered) and (fillers or not is_numbered):
            return True
        if not reading.broken_losses() or re.search(r"[:=]", lowered):
            return fillers > 2 and not is_numbered
        # `loss is nan` is a print only in a log that prints finite losses too, or that numbers it.
        return fillers > 1 + is_numbered or not (
            self.history.steps or re.search(r"^\W*(?:\d|ep|step|it|batch|after \d+ training)", lowered)
        )

    def _note_progress(self, reading: Reading, counters: dict[str, float], lowered: str) -> None:
        counter = _COUNTER.search(lowered) if "/" in lowered else None
        if counter and counter[1]:
            is_over = counter[1] == counter[2] and not self.history.steps
            self._announced_step = None if is_over else int(counter[1])
        elif list(counters) == ["batch"] and lowered.startswith("iterations:"):
            self._announced_step = int(counters["batch"])
        elif reading.step is not None and len(lowered) < 120 and not _is_prose(lowered):
            self._announced_step = reading.step
            self.history.rate = self.history.rate if reading.rate is None else reading.rate
        if reading.epoch is not None and _EPOCH_HEADING.search(lowered):
            self._epoch = reading.epoch

    def _place(self, reading: Reading, counters: dict[str, float], lowered: str) -> None:
        """Give the reading its step: its own counter, else one announced before, else its epoch."""
        last = self.history.last
        if "[" in lowered and (epoch := _BRACKETED_EPOCH.search(lowered)):
            reading.epoch = int(epoch[1] or epoch[2])
        has_own_epoch = reading.epoch is not None
        if not has_own_epoch:
            reading.epoch = self._epoch
        reading.redrawn = _is_progress_bar(lowered)
        if reading.step is None and (found := list(_COUNTER.finditer(lowered))):
            counter = found[-1]
            reading.step = int(counter[1] or counter[3] or counter[4])
            is_complete = bool(counter[1]) and counter[1] == counter[2]
            is_epoch = counter[0].endswith("]") and reading.step == reading.epoch and "batch" in counters
            if is_epoch:
                reading.step = None
            elif reading.epoch is not None and reading.epoch % 1 == 0 and is_complete:
                if last is None or last.epoch != reading.epoch or last.counts_epochs:
                    reading.step, reading.counts_epochs = int(reading.epoch), True
            elif counter[0].endswith("]") and has_own_epoch and re.search(rf"epoch:? ?\[?{counter[1]} ?/", lowered):
                reading.counts_epochs = len(found) == 1
        if reading.step is None and "batch" in counters:
            reading.step = int(counters["batch"])
        if reading.step is None:
            reading.step = self._announced_step
        if reading.step is None and last and "net output" in lowered:
            reading.step = last.step
        is_whole_epoch = reading.epoch is not None and reading.epoch % 1 == 0 and "learning_rate'" not in lowered
        is_first_of_epoch = last is None or last.epoch != reading.epoch or (last.counts_epochs and not reading.losses)
        if reading.step is None and is_whole_epoch and is_first_of_epoch:
            reading.step, reading.counts_epochs = int(reading.epoch or 0), True
        self._announced_step = None

    def _drop_placeholder(self, reading: Reading) -> None:
        if not math.isnan(reading.losses.get("loss", 0)) or (self.history.name == "loss" and self.history.recent):
            return
        if reading.step == 0 or (len(reading.losses) > 1 and reading.broken_losses() == ["loss"]):
            del reading.losses["loss"]
        else:
            self.placeholder = reading.line


def _opening(lowered: str) -> list[str]:
    found = _OPENING.match(lowered)
    return words_of(found[0]) if found else []


def _wording(lowered: str) -> list[str]:
    return [word for word in words_of(lowered) if word not in ("nan", "inf", "e")]


def _is_prose(lowered: str) -> bool:
    return bool(_PERSONAL.search(lowered) or _FILLER.search(lowered))


def _is_progress_bar(lowered: str) -> bool:
    return "it/s" in lowered or "s/it" in lowered
