"""The result of `whynan replay`."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from whynan.base.schema import Json
from whynan.render.console import plain
from whynan.render.tables import indented, table


def opinion(result: Json) -> RenderableType:
    finding = result["recorded"]["finding"]
    return Group(
        plain(f"cause: {result['cause']} ({result['confidence']})", "bold"),
        indented(plain(result["summary"], "bold")),
        Text(),
        plain(f"Recorded on {result['recorded']['device']}: {finding['cause']} ({finding['confidence']})", "bold"),
        indented(plain(finding["summary"])),
        Text(),
        Text("Here", "bold"),
        indented(table(_runs(result["here"]))),
        *differences(result["differences"], "Recorded, and here"),
    )


def _runs(here: Json) -> Iterator[tuple[Text, ...]]:
    op = here["op"]
    if op is not None and "not_run" in op:
        yield _row(f"op on {here['device']}", None, op["not_run"])
    elif op is not None:
        counts = f"broken in {op['broken']} of {op['runs']} runs"
        yield _row(f"op on {here['device']}", not op["broken"], "; ".join(filter(None, (counts, op["detail"]))))
        if here["device"] != "cpu":
            yield _row("op on cpu", op["cpu_sound"], "")
    for place, step in (here["step"] or {}).items():
        label = f"step on {here['device'] if place == 'device' else place}"
        yield _row(label, step.get("sound"), step.get("not_run") or step["detail"])


def _row(label: str, sound: bool | None, detail: str) -> tuple[Text, ...]:
    mark = Text("not run", "yellow") if sound is None else Text("ok", "green") if sound else Text("broken", "red")
    return plain(label), mark, plain(detail)


def differences(found: list[Json], title: str) -> list[RenderableType]:
    rows = [(plain(each["name"], "dim"), *(plain(value or "none") for value in each["values"])) for each in found]
    return [Text(), Text(title, "bold"), indented(table(rows))] if rows else []
