"""A log, fed in pieces of any size."""

import copy

from whynan.base.schema import Json
from whynan.base.text import without_escapes
from whynan.logs.diagnosis import diagnose
from whynan.logs.findings import is_fatal
from whynan.logs.parser import Parser
from whynan.logs.records import LONGEST_LINE, shortened
from whynan.logs.skim import Shapes

_READ_IN_FULL = 4 << 20
_BLOCK = 1 << 17
_SMALLEST_SKIMMED = 1 << 15  # a live run's output comes in smaller pieces, and is never skimmed
_SAMPLE = 800
# A compact trainer_state.json is one line, and Keras redraws its bar with backspaces.
_RECORD_BREAKS = (("}, {", "}\v{"), ("},{", "}\v{"), ("[{", "[\v{"), ("\b", "\v"), ("\r", "\v"))


class LogReader:
    def __init__(self, series: str | None = None) -> None:
        """`series` names the values of a file that holds one metric."""
        self._parser = Parser(series)
        self._shapes = Shapes()
        self._unfinished = ""
        self._line_number = 1
        self._characters = 0
        self._skimmed: tuple[int, str] | None = None  # kept, since what comes next may need its lead-up
        self._has_skimmed = False

    def feed(self, text: str) -> None:
        for start in range(0, len(text), _BLOCK):
            self._feed_block(text[start : start + _BLOCK])

    @property
    def is_fatal(self) -> bool:
        return is_fatal(self._parser)

    @property
    def fatal_streak(self) -> int:
        """A count that grows with each further bad step of a log that is fatal, and is 0 for any other."""
        history = self._parser.history
        runs = (history.loss.run, history.zero.run, history.vanished.run, self._parser.darknet.broken_run)
        return sum(runs) if self.is_fatal else 0

    def diagnosis(self) -> Json:
        ending = copy.copy(self)  # more may be fed afterwards
        ending._parser = copy.deepcopy(self._parser)
        ending._catch_up()
        ending._read(self._line_number, without_escapes(_with_record_breaks(self._unfinished)))
        ending._parser.finish()
        return diagnose(ending._parser, self._has_skimmed)

    def _feed_block(self, text: str) -> None:
        text = _with_record_breaks(self._unfinished + text)
        end = max(text.rfind("\n"), text.rfind("\v")) + 1
        block, self._unfinished = without_escapes(text[:end]), text[end:]
        if len(self._unfinished) > 2 * LONGEST_LINE:
            self._unfinished = shortened(self._unfinished) + self._unfinished[-8:]
        number = self._line_number
        self._line_number += block.count("\n")
        self._characters += len(block)
        may_skim = self._characters > _READ_IN_FULL and len(block) >= _SMALLEST_SKIMMED
        if may_skim and not self._shapes.learn(block.replace("\v", "\n")):
            self._sample_skimmed()
            self._skimmed = number, block
        elif block:
            phase = self._parser.phase()
            self._catch_up()
            self._read(number, block)
            if self._parser.phase() != phase:
                self._shapes.forget()

    def _sample_skimmed(self) -> None:
        """A few lines of each familiar block keep the curve going."""
        if self._skimmed:
            number, block = self._skimmed
            self._has_skimmed = True
            self._read(number, block[: max(block.rfind(end, 0, _SAMPLE) for end in "\n\v") + 1])
            self._parser.skip()

    def _catch_up(self) -> None:
        if self._skimmed:
            self._read(*self._skimmed)
            self._skimmed = None

    def _read(self, first_number: int, block: str) -> None:
        for number, line in enumerate(block.split("\n"), first_number):
            for record in line.split("\v"):
                if record:
                    self._parser.read(number, record)


def _with_record_breaks(text: str) -> str:
    """A vertical tab ends a record without beginning a new line of the file."""
    for old, new in _RECORD_BREAKS:
        if old[0] in text:
            text = text.replace(old, new)
    return text
