"""The diagnosis of a log, for the terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from whynan.base.schema import Json
from whynan.render import manual, stack
from whynan.render.console import count, plain
from whynan.render.log_curve import curve
from whynan.render.tables import indented, table, titled

_STYLES = {"healthy": "bold green", "warning": "bold yellow", "nonfinite": "bold red", "unreadable": "bold yellow"}
_PATTERNS = {
    "from_start": "bad from the first step logged",
    "sudden_permanent": "sudden, and bad to the end of the log",
    "growth_then_permanent": "the loss grew, then was bad to the end of the log",
    "intermittent": "intermittent: good steps follow bad ones",
}


def diagnosis(result: Json) -> RenderableType:
    parts: list[RenderableType] = [plain(result["summary"], _STYLES[result["status"]]), indented(table(facts(result)))]
    if len(result["curve"]) > 1:
        parts += ["", *curve(result["curve"])]
    return Group(*parts, *titled(sections(result)))


def sections(result: Json) -> dict[str, list[tuple[Text, ...]]]:
    quoted: set[tuple[int, str]] = set()
    following, likeliest = result["next"], [each["cause"] for each in result["suspects"][:1]]
    return {
        "Suspects, likeliest first": _causes(result["suspects"], quoted),
        "Ruled out": _causes(result["ruled_out"], quoted),
        "Versions, from the log's banner": list(stack.rows_of(result["problems"])),
        "Notes": [(plain(note),) for note in result["notes"]],
        "Next": [(plain(following["command"], "cyan"), plain(following["why"]))] if following else [],
        "More": [(manual.link(cause),) for cause in likeliest],
    }


def facts(result: Json) -> list[tuple[Text, ...]]:
    rows = [("Read", count(result["steps_read"], "logged step"))]
    if result["first_bad_step"] is not None:
        epoch = "" if result["epoch"] is None else f", in epoch {result['epoch']:g}"
        rows.append(("First bad step", f"{result['first_bad_step']}{epoch}"))
    if result["pattern"] in _PATTERNS:
        rows.append(("Pattern", _PATTERNS[result["pattern"]]))
    if result["line"]:
        rows.append((f"Line {result['line']['number']}", result["line"]["text"]))
    return [(Text(label, "dim"), plain(value)) for label, value in rows]


def _causes(causes: list[Json], quoted: set[tuple[int, str]]) -> list[tuple[Text, ...]]:
    """A line is quoted once, and referred to by number afterwards."""
    rows: list[tuple[Text, ...]] = []
    for cause in causes:
        lines = [(line["number"], line["text"]) for line in cause["lines"]]
        repeated = ", ".join(str(number) for number, text in lines if (number, text) in quoted)
        reference = f" (line{'s' * (',' in repeated)} {repeated})" if repeated else ""
        rows.append((plain(cause["cause"], "bold"), plain(cause["because"]) + Text(reference, "dim")))
        rows += [(Text(), plain(f"line {line[0]}: {line[1]}", "dim")) for line in lines if line not in quoted]
        quoted.update(lines)
    return rows
