"""What an audit of the stack read, and the problems that it found."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from whynan.base.schema import Json
from whynan.render.console import count, plain
from whynan.render.tables import indented, table

_STYLES = {"error": "bold red", "warning": "bold yellow", "hint": "cyan"}


def problems(problems: list[Json]) -> RenderableType:
    return table(rows_of(problems))


def rows_of(problems: list[Json]) -> Iterator[tuple[Text, Text]]:
    for number, problem in enumerate(problems):
        if number:
            yield Text(), Text()
        yield Text(problem["severity"], _STYLES[problem["severity"]]), plain(problem["summary"])
        yield Text("fix", "dim"), plain(problem["fix"])
        yield Text("source", "dim"), plain(problem["source"], "dim")


def audit(result: Json) -> RenderableType:
    sections = {
        "Found": table((plain(name, "dim"), plain(value)) for name, value in result["found"].items()),
        "Problems": problems(result["problems"]),
        "Not checked": table((plain(gap),) for gap in result["not_checked"]),
    }
    parts: list[RenderableType] = []
    for (title, content), key in zip(sections.items(), ("found", "problems", "not_checked"), strict=True):
        if result[key]:
            parts += [Text(title, "bold"), indented(content), Text()]
    return Group(*parts, Text.assemble(("whynan: ", "bold"), _conclusion(result["problems"])))


def _conclusion(problems: list[Json]) -> str:
    severities = [problem["severity"] for problem in problems]
    tally = ", ".join(count(severities.count(severity), severity) for severity in _STYLES if severity in severities)
    if set(severities) - {"hint"}:
        return f"{tally}."
    return "no known fault in what was checked" + (f"; {tally}." if tally else ".")
