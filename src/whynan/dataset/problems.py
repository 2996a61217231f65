"""What the lint has found so far."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from whynan.base.errors import UsageError
from whynan.base.schema import Json
from whynan.dataset.files import numbered_lines

_MOST_LISTED_OF_A_RULE = 1000


class Problems:
    def __init__(self) -> None:
        self.listed: list[Json] = []
        self.by_rule: Counter[str] = Counter()
        self.by_severity: Counter[str] = Counter()
        self.checked: Counter[str] = Counter()
        self.not_checked: list[str] = []

    def add(self, severity: str, rule: str, file: Path, line: int | None, summary: str, fix: str) -> None:
        self.by_rule[rule] += 1
        self.by_severity[severity] += 1
        if self.by_rule[rule] <= _MOST_LISTED_OF_A_RULE:
            place = {"file": str(file), "line": line}
            self.listed.append({"severity": severity, "rule": rule, **place, "summary": summary, "fix": fix})

    def lines_of(self, file: Path) -> Iterator[tuple[int, str]]:
        """For a file that another names: if it cannot be read, that is one problem among others."""
        try:
            yield from numbered_lines(file)
        except UsageError as error:
            self.add("error", "unreadable", file, None, str(error), "Restore the file.")


def shortened(text: str) -> str:
    return text if len(text) <= 120 else f"{text[:120]}..."
