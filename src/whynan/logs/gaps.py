"""Tells a loss that was not measured on a row from one that was NaN there."""

from collections.abc import Callable
from dataclasses import dataclass, field

from whynan.logs.fields import Reading, is_held_out
from whynan.logs.trouble import Onset, Trouble, same_step

_MOST_COLUMNS = 64


@dataclass
class Column:
    """One loss of a table or of JSON records, where pandas and JSON writers save a NaN as nothing."""

    absent: Trouble = field(default_factory=Trouble)
    holes: Trouble = field(default_factory=Trouble)  # absent from a row of the kind that has it
    companions: set[str] | None = None  # filled on every row that has this loss
    last: Reading | None = None
    values: int = 0

    def has_ended(self) -> bool:
        """Loggers that write each metric on a row of its own leave shorter gaps all along."""
        run, usual = self.absent.run, self.absent.longest_ended_run
        return self.values > 0 and run >= 2 * usual + (2 if self.holes.run else 5)

    def has_holes(self) -> bool:
        return self.holes.sound_before >= 2 and self.values > self.holes.count > 0


class Blanks:
    def __init__(self) -> None:
        self._columns: dict[str, Column] = {}

    def add(self, reading: Reading, onset: Callable[[Reading], Onset]) -> None:
        for name in (*reading.losses, *reading.held_out):
            if column := self._column(name):
                column.companions = reading.filled & (column.companions or reading.filled)
                column.last, column.values = reading, column.values + 1
                column.absent.sound(reading)
                column.holes.sound(reading)
        for name in reading.blanks:
            if (column := self._column(name)) and not same_step(reading, column.last):
                column.absent.note(reading, True, onset)
                if column.companions is not None and reading.filled <= column.companions:
                    column.holes.note(reading, True, onset)

    def suspicious(self, total_names: frozenset[str]) -> list[tuple[Onset, Trouble]]:
        """Where each loss that may hide a NaN first did so."""
        found = []
        has_loss = any(column.values for column in self._columns.values())
        for name, column in self._columns.items():
            is_all_blank = not column.values and column.absent.run >= 2 and (name in total_names or not has_loss)
            if column.has_holes() and column.holes.first and not is_held_out(name):
                found.append((column.holes.first, column.holes))
            elif column.absent.current and (column.has_ended() or (is_all_blank and not is_held_out(name))):
                found.append((column.holes.current or column.absent.current, Trouble()))
        return found

    def _column(self, name: str) -> Column | None:
        if name not in self._columns and len(self._columns) < _MOST_COLUMNS:
            self._columns[name] = Column()
        return self._columns.get(name)


@dataclass
class Schedule:
    """Validation that runs on every Nth row, in a log that writes NaN for it on the others."""

    gap: int = 0  # the rows between two evaluations, once known
    evaluations: int = 0
    _run: int = 0
    _last_gap: int = 0
    _repeats: int = 0
    _is_ruled_out: bool = False

    def is_placeholder(self, reading: Reading) -> bool:
        """Takes each row whose validation losses are all NaN."""
        self._run += 1
        if reading.has_score:  # so validation did run
            self._is_ruled_out |= not self.gap
            self._run = 0
            return False
        return self.gap > 0 and self._run % (self.gap + 1) > 0

    def evaluated(self, last_bad: Reading | None) -> bool:
        """Takes each row with a finite validation loss. True when that shows the NaNs so far to be placeholders."""
        run, self._run = self._run, 0
        self.evaluations += 1
        if self.gap or self._is_ruled_out:
            return False
        if self.evaluations == 1 and not (run and last_bad and last_bad.lacks_score):
            self._last_gap, self._repeats = run, 1
            return False
        # Only the first gap may be shorter than the rest.
        self._is_ruled_out = not run or (run != self._last_gap and (self.evaluations > 2 or run < self._last_gap))
        self._last_gap, self._repeats = run, self._repeats + 1 if run == self._last_gap else 1
        if self.evaluations == 1 or (not self._is_ruled_out and self._repeats >= (2 if run > 1 else 3)):
            self.gap, self._is_ruled_out = run, False
        return self.gap > 0

    def lose_count(self) -> None:
        self._run = 0
