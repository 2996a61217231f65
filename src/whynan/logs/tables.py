"""Numbers that take their names from a header: CSV, printed tables and Ultralytics' rows."""

import csv
import re
from dataclasses import dataclass, field

from whynan.logs.fields import NUMBER, Line, Reading, number, read_fields, role_of

_CELL = re.compile(rf"({NUMBER})(?:/\d+)?")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([,.'\s])\d{3}(?:\1\d{3})*(?!\1)([.,]\d+)?")
_DECIMAL_COMMA = re.compile(r"-?(?:0,\d+|[\d.]+,(?:\d{1,2}|\d{4,}))(?:e[-+]?\d+)?")
_TWO_WORD_NAME = re.compile(r"\b(train|training|val|valid|validation|test|eval|learning|grad) (?=loss|rate|norm)")
_ULTRALYTICS_ROW = re.compile(
    rf"(?<![\w/.:-])(\d{{1,6}})/\d+\s+(?:[\d.]+g|(\d{{1,9}})/\d+)((?:\s+{NUMBER}(?![\d.])){{3,16}})"
)
_TENSORBOARD_HEADER = re.compile(r"\W?wall time\W+step\W+value\W*")
_NOT_ULTRALYTICS_LOSSES = ("instances", "size", "labels", "targets", "ntargets", "img_size", "time", "top1_acc")
_LONGEST_NAME = 60


@dataclass
class Table:
    names: list[str] = field(default_factory=list)
    separator: str | None = None
    ultralytics_names: list[str] = field(default_factory=list)
    is_tensorboard_download: bool = False

    def read_header(self, lowered: str) -> bool:
        words = lowered.split()
        if words[0] == "epoch" and len(words) > 3 and words[1] in ("gpu_mem", "batch") and words[2][0].isalpha():
            self.ultralytics_names = words[2:]
            if words[1] == "gpu_mem":
                return True
        if _TENSORBOARD_HEADER.fullmatch(lowered):
            self.is_tensorboard_download = True
        if ("loss" not in lowered and "cost" not in lowered) or ": " in lowered or "=" in lowered:
            return False
        separator = max(",;\t|│", key=lowered.count)
        chosen = separator if separator in lowered else None
        names = _cells(_TWO_WORD_NAME.sub(r"\1_", lowered), chosen)
        roles = {role_of(name) for name in names if name.count(" ") < 3 and len(name) <= _LONGEST_NAME}
        if any(_CELL.fullmatch(name) for name in names) or not roles & {"loss", "held_out"}:
            return False
        if chosen is None and len(names) > 1 and role_of(names[0]) is None:
            return False  # a sentence
        self.names, self.separator = names, chosen
        return True

    def read_row(self, line: Line, lowered: str) -> Reading | None:
        if not self.names:
            return None
        cells = _cells(lowered.replace("no log", "-"), self.separator)
        if len(cells) != len(self.names) and (self.separator is None or len(cells) < 2):
            return None
        has_decimal_comma = self.separator == ";" or any(map(_DECIMAL_COMMA.fullmatch, cells))
        cells = [_plain(cell, name, has_decimal_comma) for name, cell in zip(self.names, cells, strict=False)]
        named = [
            (name, found[1]) for name, cell in zip(self.names, cells, strict=False) if (found := _CELL.fullmatch(cell))
        ]
        if not named:
            return None
        reading, counters = read_fields(line, named)
        if reading.step is None and "batch" in counters:
            reading.step = int(counters["batch"])
        is_whole_row = len(cells) == len(self.names) and (reading.step is not None or reading.epoch is not None)
        reading.is_blank = bool(self.separator) and is_whole_row and not reading.losses and not reading.held_out
        return reading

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
