"""The result of `whynan dataset`."""

from rich.console import Group, RenderableType
from rich.text import Text

from whynan.base.schema import Json
from whynan.render.console import count, plain
from whynan.render.tables import indented, table

_STYLES = {"error": "red", "warning": "yellow", "hint": "dim"}
_MOST_SHOWN_OF_A_RULE = 5
_NOUNS = {"cfg": "cfg file", "images": "image", "label_files": "label file", "boxes": "label"}


def findings(result: Json) -> RenderableType:
    by_rule: dict[str, list[Json]] = {}
    for problem in sorted(result["problems"], key=lambda each: list(_STYLES).index(each["severity"])):
        by_rule.setdefault(problem["rule"], []).append(problem)
    parts: list[RenderableType] = []
    for rule, problems in by_rule.items():
        shown = problems[:_MOST_SHOWN_OF_A_RULE]
        parts += map(_line, shown)
        notes = [f"fix: {fix}" for fix in dict.fromkeys(problem["fix"] for problem in shown)]
        if more := result["counts"][rule] - len(shown):
            notes.insert(0, f"and {more:,} more like these (see --json)")
        parts += [*(indented(plain(note, "dim")) for note in notes), Text()]
    checked = ", ".join(count(number, _NOUNS[name]) for name, number in result["checked"].items() if number)
    totals = f"{count(result['errors'], 'error')} and {count(result['warnings'], 'warning')}"
    return Group(
        *parts,
        Text(f"{totals} in {checked}." if checked else f"{totals}.", "bold"),
        Text("This is lint: a problem here need not be the cause of a NaN. `whynan log` reads the training's log."),
        indented(table((Text("not checked", "dim"), Text(limit)) for limit in result["not_checked"])),
    )


def _line(problem: Json) -> Text:
    place = problem["file"] if problem["line"] is None else f"{problem['file']}:{problem['line']}"
    severity = Text(problem["severity"], _STYLES[problem["severity"]])
    return Text.assemble(plain(place, "bold"), ": ", severity, ": ", plain(problem["summary"]))
