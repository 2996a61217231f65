"""The progress and the result of `whynan burn`."""

import contextlib
import io
import math
from collections.abc import Callable, Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from whynan.base.schema import Json
from whynan.burn.cards import risen_counters
from whynan.probe.core.burn.verdict import label_of
from whynan.render.console import console, count, plain, say
from whynan.render.tables import indented, table, titled

_SECONDS_BETWEEN_LOG_LINES = 30
_STATUS_STYLES = {"passed": "bold green", "failed": "bold red", "incomplete": "bold yellow"}
_OUTCOME_STYLES = {"sound": "green", "not_run": "yellow"}


@contextlib.contextmanager
def progress(seconds: float) -> Iterator[Callable[[Json, list[Json]], None]]:
    """One line that changes on a terminal, and a line now and then in a log."""
    logged_at = -math.inf

    def log(state: Json, cards: list[Json]) -> None:
        nonlocal logged_at
        if state["seconds"] - logged_at >= _SECONDS_BETWEEN_LOG_LINES:
            logged_at = state["seconds"]
            say(_progress_line(state, cards, seconds))

    if not console().is_terminal:
        yield log
        return
    with Live(Text("Starting. Ctrl-C reports what is done so far."), console=console(), transient=True) as live:
        yield lambda state, cards: live.update(plain(_progress_line(state, cards, seconds)))


def _progress_line(state: Json, cards: list[Json], seconds: float) -> str:
    runs, wrong = (sum(check[field] for check in state["checks"]) for field in ("runs", "wrong"))
    parts = [f"{_clock(state['seconds'])} of {_clock(seconds)}", f"{wrong:,} wrong in {count(runs, 'result')}"]
    for card in cards:
        heat = "" if card["temperature"] is None else f" {card['temperature']} C,"
        risen = ", ".join(f"{name} +{rise}" for name, rise in risen_counters(card).items())
        quiet = "no new errors" if card["error_counters"] else "no error counters"
        parts.append(f"{_name_of(card)}{heat} {risen or quiet}")
    if state["current"] is not None:
        parts.append(label_of(state["checks"][state["current"]]))
    return " | ".join(parts)


def _clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))


def _name_of(card: Json) -> str:
    return str(card["device"] or f"nvidia-smi's card {card['index']}")


def outcome(result: Json, every_check: bool = False) -> RenderableType:
    title = plain(headline(result), _STATUS_STYLES[result["status"]])
    return Group(title, indented(plain(result["summary"], "bold")), *titled(sections(result, every_check)))


def headline(result: Json) -> str:
    cause = {None: "", "unknown": ", cause: unknown"}.get(
        result["cause"], f", cause: {result['cause']} ({result['confidence']})"
    )
    return f"{result['status']} after {_clock(result['seconds'])}{cause}"


def sections(result: Json, every_check: bool = False) -> dict[str, list[tuple[Text, ...]]]:
    return {
        "Devices": list(_devices(result)),
        "Checks": list(_each_check(result["checks"]) if every_check else _checks_by_name(result["checks"])),
        "First wrong values": list(_wrong_values(result["checks"])),
        "Try first": [(Text(f"{number}."), plain(fix)) for number, fix in enumerate(result["try_first"], 1)],
        "What this does not prove": [(Text("-"), plain(limit)) for limit in result["not_proven"]],
    }


def for_the_vendor(result: Json) -> str:
    facts = {"started": result["started"], "engine": result["engine"], **result["environment"]["software"]}
    method = (
        "Each check repeats fixed work on fixed inputs, and compares the result with an answer known from the CPU."
        " Memory, copies and matmul must match exactly, and the other ops within rounding. NaN counts as wrong."
    )
    page = Console(file=io.StringIO(), width=110, record=True, color_system=None)
    page.print(plain(f"Device test by whynan {result['whynan']}"), Text(), Text(method), Text(), sep="\n")
    page.print(table((plain(name), plain(value)) for name, value in facts.items()), Text(), outcome(result, True))
    return "".join(f"{line.rstrip()}\n" for line in page.export_text().splitlines())


def _devices(result: Json) -> Iterator[tuple[Text, ...]]:
    known = {card["device"] for card in result["cards"]}
    for device in result["environment"]["devices"]:
        if device["device"] not in known:
            identity = ", ".join(filter(None, (device["name"], device["uuid"])))
            yield plain(device["device"]), plain(f"{identity} (no temperature or error counters)")
    for card in result["cards"]:
        serial = f"serial {card['serial']}" if card["serial"] else "serial not given (see the card's label)"
        yield plain(_name_of(card)), plain(f"{card['name']}, {card['uuid']}, {serial}")
        if card["hottest"] is not None:
            yield Text(), plain(f"at most {card['hottest']} C")
        for name, (before, now) in card["error_counters"].items():
            yield Text(), plain(f"{name}: {before:,} before, {now:,} after", "red" if now > before else "dim")


def _each_check(checks: list[Json]) -> Iterator[tuple[Text, ...]]:
    return (_row(label_of(check), [check]) for check in checks)


def _checks_by_name(checks: list[Json]) -> Iterator[tuple[Text, ...]]:
    """The dtypes that were sound share a row."""
    groups: dict[object, list[Json]] = {}
    for check in checks:
        shares_row = check["outcome"] == "sound" or not (check["runs"] or check["not_run"])
        key = (check["name"], *check["devices"], check["outcome"]) if shares_row else label_of(check)
        groups.setdefault(key, []).append(check)
    for group in groups.values():
        yield _row(label_of({**group[0], "dtype": None}), group, with_dtypes=True)


def _row(label: str, group: list[Json], with_dtypes: bool = False) -> tuple[Text, ...]:
    first, runs = group[0], sum(check["runs"] for check in group)
    tally = f"{first['wrong']:,} of {count(runs, 'run')}" if first["wrong"] else count(runs, "run")
    details = [tally, first["size"], first["error"]] if runs else [first["not_run"] or "not reached"]
    if with_dtypes:
        details += [check["dtype"] for check in group]
    mark = Text(first["outcome"].replace("_", " "), _OUTCOME_STYLES.get(first["outcome"], "red"))
    return plain(label), mark, plain(", ".join(filter(None, details)))


def _wrong_values(checks: list[Json]) -> Iterator[tuple[Text, ...]]:
    for check in checks:
        if first := check["first_wrong"]:
            where = f"{first['count']:,} of {first['total']:,} values at {_clock(check['first_wrong_seconds'])}"
            yield plain(label_of(check)), plain(f"{where}: got {first['got']}, expected {first['expected']}")
