"""Darknet's cfg files."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from whynan.base.errors import UsageError
from whynan.dataset.files import numbered_lines
from whynan.dataset.problems import Problems, shortened

_HEADS = ("yolo", "gaussian_yolo", "region")
# The rate of the stock YOLO cfg files lies between 0.001 and 0.00261.
_HIGHEST_USUAL_RATE = 0.00261


@dataclass
class Section:
    name: str
    line: int
    options: dict[str, tuple[int, str]] = field(default_factory=dict)

    def line_of(self, key: str) -> int:
        return self.options.get(key, (self.line, ""))[0]


def read_sections(file: Path) -> list[Section]:
    """The first has no name, and holds what comes before any `[section]`: all of a .data file."""
    sections = [Section("", 1)]
    for number, line in numbered_lines(file):
        line = line.partition("#")[0].strip()
        if line.startswith("["):
            sections.append(Section(line.strip("[] \t").lower(), number))
        elif "=" in line and not line.startswith(";"):
            key, _, value = line.partition("=")
            sections[-1].options.setdefault(key.strip().lower(), (number, value.strip()))  # Darknet takes the first
    return sections


class Cfg:
    def __init__(self, file: Path, problems: Problems) -> None:
        self._file, self._problems = file, problems
        self._sections = read_sections(file)[1:]
        self.is_darknets = bool(self._sections) and self._sections[0].name in ("net", "network")

    def check(self, gpus: int, data_classes: int | None) -> int | None:
        """Returns the number of classes, if the detection layers agree on it."""
        if not self.is_darknets:
            raise UsageError(f"{self._file} is no Darknet cfg: it does not start with [net].")
        self._problems.checked["cfg"] += 1
        self._check_schedule(self._sections[0], gpus)
        counts = set()
        for before, head in pairwise(self._sections):
            if head.name in _HEADS and (classes := self._number(head, "classes", 20)) is not None:
                counts.add(int(classes))
                data_classes = int(classes) if data_classes is None else data_classes
                if classes != data_classes:
                    summary = f"classes={classes:g} here, and {data_classes} elsewhere."
                    self._add(
                        "error", head, "classes", summary, "Give the .data file and every detection layer the same."
                    )
                self._check_head(before, head, classes)
        return counts.pop() if len(counts) == 1 else None

    def _check_schedule(self, net: Section, gpus: int) -> None:
        rate, burn_in = self._number(net, "learning_rate", 0.001), self._number(net, "burn_in", 0)
        if burn_in == 0:
            summary = "There is no burn_in, so the full learning rate applies from the first iteration."
            self._add("warning", net, "burn_in", summary, f"Set burn_in={1000 * gpus}.")
        if rate is not None and rate * gpus > _HIGHEST_USUAL_RATE:
            summary, fix = f"The rate {rate:g} is above that of the stock YOLO cfg files.", "Try learning_rate=0.001."
            if gpus > 1:
                summary = (
                    f"Darknet multiplies the rate by the {gpus} GPUs, to {rate * gpus:g} (hank-ai's no longer does)."
                )
                lower = min(rate, _HIGHEST_USUAL_RATE) / gpus
                fix = f"Set learning_rate={lower:.3g} and burn_in={(burn_in or 1000) * gpus:g}."
            self._add("warning", net, "learning_rate", summary, fix)
        if self._number(net, "batch", 1) == 1:
            self._add("hint", net, "batch", "batch=1 is the setting for testing.", "To train, try batch=64.")

    def _check_head(self, before: Section, head: Section, classes: float) -> None:
        anchors, mask = self._numbers(head, "anchors"), self._numbers(head, "mask")
        total, coords = self._number(head, "num", 1), self._number(head, "coords", 4)
        if anchors and min(anchors) <= 0:
            summary = "An anchor is not above 0, so the target log(size / anchor) is not finite."
            self._add("error", head, "anchors", summary, "Compute the anchors again, without empty boxes.")
        if total is None or coords is None or mask is None:
            return
        if anchors and len(anchors) < 2 * total:
            summary = f"num={total:g} needs {2 * total:g} anchor values, and there are {len(anchors)}."
            self._add("error", head, "anchors", summary, "Give a width and a height for each anchor.")
        if any(not 0 <= index < total for index in mask):
            self._add("error", head, "mask", f"The mask names an anchor beyond num={total:g}.", "Count from 0.")
        extra = {"yolo": 5, "gaussian_yolo": 9, "region": coords + 1}[head.name]
        boxes = len(mask) or total
        wanted = (classes + extra) * boxes
        if before.name in ("convolutional", "conv") and self._number(before, "filters", 1) not in (None, wanted):
            summary = f"The layer on line {head.line} needs ({classes:g} classes + {extra:g}) x {boxes:g} filters."
            self._add("error", before, "filters", summary, f"Set filters={wanted:g}.")

    def _number(self, section: Section, key: str, default: float) -> float | None:
        numbers = self._numbers(section, key)
        return None if numbers is None else numbers[0] if numbers else default

    def _numbers(self, section: Section, key: str) -> list[float] | None:
        text = section.options.get(key, (0, ""))[1]
        try:
            numbers = [float(part) for part in text.split(",") if part.strip()]
        except ValueError:
            numbers = [math.nan]
        if all(map(math.isfinite, numbers)) and (len(numbers) < 2 or key in ("anchors", "mask")):
            return numbers
        fix = "Write the number itself, with a point for decimals: Darknet works out no formula."
        self._add("error", section, key, f"{key}={shortened(text)} is not a number.", fix)
        return None

    def _add(self, severity: str, section: Section, key: str, summary: str, fix: str) -> None:
        self._problems.add(severity, key, self._file, section.line_of(key), summary, fix)
