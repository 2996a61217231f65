"""Numbers that take their names from a header: CSV, printed tables and Ultralytics' rows."""

import csv
import math
import re
from bisect import bisect_right
from dataclasses import dataclass, field

from whynan.logs import columns
from whynan.logs.doubts import is_doubtful
from whynan.logs.fields import Line, Reading, read_fields, role_of
from whynan.logs.numerals import NUMBER, may_hold_nan, number

_CELL = re.compile(rf"\[*({NUMBER})\]*(?:/\d+| ?(?:\(|±|\+/-) ?({NUMBER})\)?)?")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([,.'\s])\d{3}(?:\1\d{3})*(?!\1)([.,]\d+)?")
_DECIMAL_COMMA = re.compile(r"-?(?:0,\d+|[\d.]+,(?:\d{1,2}|\d{4,}))(?:e[-+]?\d+)?")
_TWO_WORD_NAME = re.compile(r"\b(train|training|val|valid|validation|test|eval|learning|grad) (?=loss|rate|norm)")
_ULTRALYTICS_ROW = re.compile(
    rf"(?<![\w/.:-])(\d{{1,6}})/\d+\s+(?:[\d.]+g|(\d{{1,9}})/\d+)((?:\s+{NUMBER}(?![\d.])){{3,16}})"
)
_MLFLOW_ROW = re.compile(rf"\d{{13}}[\s,;]+({NUMBER})[\s,;]+(\d{{1,12}})(?: \S+ \S+)?")  # time, value and step
# What srun, torchrun and loggers put before each line.
_PREFIX = re.compile(
    r"(?:\d{1,5}: |\[[^\]]{1,60}\]:?|\d{4}-\d\d-\d\d[ t][\d:.,]+z?:?)(?: ?(?:\[[^\]]{1,60}\]|info)| [-|:])*"
)
_MAY_BE_HEADER = re.compile(r"loss|cost|value|nll|mse|elbo")
_NOT_ULTRALYTICS_LOSSES = ("instances", "size", "labels", "targets", "ntargets", "img_size", "time", "top1_acc")
_LONGEST_NAME = 60
_LONGEST_PLACEHOLDER = len("skipped")


@dataclass
class Table:
    series: str | None = None  # the metric that the file is named after
    names: list[str] = field(default_factory=list)
    spans: list[tuple[int, int]] = field(default_factory=list)  # where each name is printed
    runs: int = 1
    has_prefix: bool = False
    separator: str | None = None
    ultralytics_names: list[str] = field(default_factory=list)
    has_unnamed_series: bool = False

    def read_header(self, lowered: str, indent: int) -> bool:
        words = lowered.split()
        if words[0] == "epoch" and len(words) > 3 and words[1] in ("gpu_mem", "batch") and words[2][0].isalpha():
            self.ultralytics_names = words[2:]
            if words[1] == "gpu_mem":
                return True
        if not _MAY_BE_HEADER.search(lowered):
            return False
        if prefix := _PREFIX.match(lowered):
            lowered, indent = lowered[prefix.end() :], 0
        unquoted = re.sub(r'"[^"]*"', "", lowered)
        separator = max(",;\t|│", key=unquoted.count)
        chosen = separator if separator in unquoted else None
        joined = _TWO_WORD_NAME.sub(r"\1_", lowered)
        names, runs = columns.without_runs(_cells(joined, chosen))
        if any(": " in name or "=" in name or _CELL.fullmatch(name) for name in names):
            return False
        roles = {role_of(name) for name in names if name.count(" ") < 3 and len(name) <= _LONGEST_NAME}
        if not roles & {"loss", "held_out"}:
            if not columns.has_value_column(names):
                return False
            self.has_unnamed_series = not set(columns.KEYS).intersection(names)
        if chosen is None and len(names) > 1 and role_of(names[0]) is None and names[0] not in columns.KEYS:
            return False  # a sentence
        self.names, self.separator, self.runs, self.spans = names, chosen, runs, _spans(joined, indent)
        self.has_prefix = bool(prefix)
        return True

    def read_row(self, line: Line, lowered: str, indent: int) -> Reading | None:
        if not self.names:
            return self._read_mlflow_row(line, lowered)
        if self.has_prefix and (prefix := _PREFIX.match(lowered)):
            lowered, indent = lowered[prefix.end() :], 0
        cells = _cells(lowered.replace("no log", "-     "), self.separator)
        if len(cells) != len(self.names) and self.separator is None:
            cells = self._under_names(cells, _spans(lowered.replace("no log", "-     "), indent))
        if len(cells) < min(2, len(self.names)):
            return self._read_mlflow_row(line, lowered)
        has_decimal_comma = self.separator == ";" or any(map(_DECIMAL_COMMA.fullmatch, cells))
        row = [(name, _plain(cell, name, has_decimal_comma)) for name, cell in zip(self.names, cells, strict=False)]
        row = [(name, cell) for name, cell in columns.by_metric(row, self.series) if name]
        found = [(name, value) for name, cell in row if (value := _CELL.fullmatch(cell))]
        if not found:
            return None
        reading, counters = read_fields(line, [(name, value[1]) for name, value in found])
        if reading.step is None and "batch" in counters:
            reading.step = int(counters["batch"])
        # A line cut short is still being written, and of several runs one may end first.
        is_whole = len(cells) >= len(self.names) or self.separator == "\t"
        if is_whole and self.runs < 2 and (reading.step is not None or reading.epoch is not None or self.separator):
            unread = (name for name, _ in row if name not in reading.filled)
            reading.blanks = [name.replace(" ", "_") for name in unread if role_of(name) in ("loss", "held_out")]
        reading.filled |= {name for name, cell in row if len(cell) > _LONGEST_PLACEHOLDER}
        if may_hold_nan(lowered):
            others = [(name, value[2] if role_of(name) else value[1]) for name, value in found]
            reading.strays = [
                name for name, text in others if text and not math.isfinite(number(text)) and is_doubtful(name, text)
            ]
        return reading

    def _read_mlflow_row(self, line: Line, lowered: str) -> Reading | None:
        row = _MLFLOW_ROW.fullmatch(lowered)
        self.has_unnamed_series |= bool(row)
        return read_fields(line, [(self.series, row[1]), ("step", row[2])])[0] if row and self.series else None

    def _under_names(self, cells: list[str], spans: list[tuple[int, int]]) -> list[str]:
        """A printed row with empty cells, or with pandas' index, is matched to the header by position."""
        if len(cells) < 2 or not _CELL.fullmatch(cells[0]) or 2 * sum(map(_is_number, cells)) < len(cells):
            return []
        placed = [""] * len(self.names)
        for order, (cell, (start, end)) in enumerate(zip(cells, spans, strict=True)):
            at = bisect_right(self.spans, start, key=lambda span: span[1])
            if at < len(placed) and self.spans[at][0] < end and not placed[at]:
                placed[at] = cell
            elif order or len(cells) < len(self.names):
                return []
        return placed

    def read_ultralytics_row(self, line: Line, lowered: str) -> Reading | None:
        row = _ULTRALYTICS_ROW.search(lowered)
        if not row:
            return None
        cells = row[3].split()
        names = self.ultralytics_names
        if len(names) != len(cells):
            names = [f"column {place}" for place in range(3, len(cells) + 1)]  # the last two are no losses
        reading = Reading(line, int(row[2]) if row[2] else None, epoch=int(row[1]))
        for name, cell in zip(names, cells, strict=False):
            if name not in _NOT_ULTRALYTICS_LOSSES and not name.endswith("_acc"):
                (reading.held_out if role_of(name) == "held_out" else reading.losses)[name] = number(cell)
        return reading


def _is_number(cell: str) -> bool:
    return bool(_CELL.fullmatch(cell))


def _spans(text: str, indent: int) -> list[tuple[int, int]]:
    return [(word.start() + indent, word.end() + indent) for word in re.finditer(r"\S+", text)]


def _cells(text: str, separator: str | None) -> list[str]:
    if separator is None:
        return text.split()
    if '"' in text:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
    return [cell.strip() for cell in text.split(separator)]


def _plain(cell: str, name: str, has_decimal_comma: bool) -> str:
    """A number as a spreadsheet saves it. 1,500 and 1.500 are thousands only where a fraction makes no sense."""
    if grouped := _GROUPED.fullmatch(cell):
        mark, fraction = grouped.groups()
        is_count = role_of(name) in ("global_step", "step", "batch") and (mark == "," or has_decimal_comma)
        if fraction or is_count or mark not in ",." or cell.count(mark) > 1:
            cell = cell.replace(mark, "")
    return cell.replace(",", ".")
