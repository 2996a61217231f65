"""What the page and the Markdown say of a run, a comparison, a log or a burn test."""

import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import cast

from rich.text import Text

from whynan import __version__
from whynan.base.schema import Json, Report, Saved
from whynan.probe.core.base.formats import Finding
from whynan.render import burn_test, log_diagnosis, records, rows, run_comparison, stack, terminal
from whynan.render.console import near, plain

Rows = list[tuple[Text, ...]]
COMPARE, LOG, BURN = "compare", "log", "burn"
_MOST_RANKS = 64


@dataclass
class Page:
    headline: str
    summary: str
    is_fault: bool
    cause: str | None = None
    place: str | None = None
    # Numbered source lines, and the guilty one's number.
    context: list[tuple[int, str]] = field(default_factory=list)
    line: int | None = None
    fixes: Rows = field(default_factory=list)
    facts: Rows = field(default_factory=list)
    # By the name of the run: its history, as in report.json, and its bad steps.
    histories: dict[str, tuple[Json, list[int]]] = field(default_factory=dict)
    magnitudes: list[Json] = field(default_factory=list)
    bad_values: Json | None = None
    comparison: Json | None = None
    layers: Json | None = None
    onset: int | None = None
    path: list[str] = field(default_factory=list)
    sections: dict[str, Rows] = field(default_factory=dict)
    # These show training data or this machine's files, so a bug report goes without them.
    private_sections: dict[str, Rows] = field(default_factory=dict)
    leading_sections: dict[str, Rows] = field(default_factory=dict)
    hosts: set[str] = field(default_factory=set)
    closing: str = ""


def page_of(saved: Saved) -> Page:
    build = {COMPARE: _of_comparison, LOG: _of_log, BURN: _of_burn}.get(saved.get("kind", ""))
    return build(dict(saved)) if build else _of_run(cast(Report, saved))


def is_fault(saved: Saved) -> bool:
    if saved.get("kind") == COMPARE:
        return saved["parted_at"] is not None or not all(run["finite"] for run in saved["runs"])
    return saved["status"] in ("nonfinite", "unstable", "warning", "failed")


def _of_run(report: Report) -> Page:
    finding, closing = report["finding"], terminal.closing_line(report, None)
    page = _of_log(report["log"]) if report["log"] else Page(report["status"], "", is_fault(report))
    page.closing = closing[:1].upper() + closing[1:]
    if report["history"]:
        page.histories = {"": (report["history"], report["bad_steps"])}
    if finding and not report["log"]:
        _add_finding(page, report, finding)
    page.sections |= _filled(
        {"On this machine": stack.rows_of(report["problems"]), "Environment": _environment(report)}
    )
    return page


def _add_finding(page: Page, report: Report, finding: Finding) -> None:
    page.headline = rows.headline(finding) + ", healed" * (report["status"] == "healed")
    page.summary, page.cause, page.line = finding["summary"], finding["cause"], finding["line"]
    if finding["file"]:
        page.place = f"{near(finding['file'])}:{finding['line']}"
        lines = textwrap.dedent("\n".join(plain(text.expandtabs()).plain for _, text in finding["context"])).split("\n")
        page.context = [(int(number), line) for (number, _), line in zip(finding["context"], lines, strict=False)]
    page.fixes = list(rows.fixes(finding))
    page.facts = list(rows.facts({**finding, "operands": [], "file": finding["surfaced"] and finding["file"]}))
    page.magnitudes, page.bad_values = finding.get("magnitudes", []), finding.get("bad_values")
    surfaced: Saved = finding["surfaced"] or {}
    stations = [{**finding, **surfaced}, *finding["path"]] if finding["path"] else []
    page.path = [_station(each) for each in stations if each["op"]]
    page.sections = _filled(
        {
            "Experiments": rows.experiments(report),
            rows.RANKS: rows.ranks(report, _MOST_RANKS),
            rows.HEALING: rows.actions(report),
        }
    )
    operands = [(plain(operand),) for operand in finding["operands"]]
    capsule = "Capsule (it holds weights and training data)"
    page.private_sections = _filled({"Operands": operands, capsule: rows.capsule(finding["capsule"])})
    page.leading_sections = _filled({rows.APPLYING: rows.applying(report), records.TITLE: records.rows(finding)})
    page.comparison, page.layers = finding.get("comparison"), finding.get("layers")
    page.onset = onset["step"] if (onset := finding.get("onset")) else None
    page.facts += [(Text("shapes", "dim"), plain(", ".join(shapes))) for shapes in [_shapes(finding)] if shapes]
    page.hosts = set(filter(None, (finding["host"], *(row["host"] for row in report["ranks"]))))


def _shapes(finding: Finding) -> list[str]:
    return [operand.partition("]:")[0] + "]" for operand in finding["operands"] if "]:" in operand]


def _station(station: Json) -> str:
    where = station["module"] or (station["line"] and f"line {station['line']}")
    return str(station["op"]) + " (derivative)" * bool(station["phase"] == "backward") + f" in {where}" * bool(where)


def _environment(saved: Saved) -> Rows:
    environment = saved["environment"] or {}
    cards = {card["device"]: card["name"] for card in environment.get("devices", ())}
    named = {**environment.get("software", {}), **cards, "dtype": environment.get("dtype")}
    named["whynan"] = saved.get("whynan", __version__)
    return [(plain(name, "dim"), plain(value)) for name, value in named.items() if value]


def _of_comparison(result: Json) -> Page:
    page = Page(
        "the runs differ" if is_fault(result) else "the runs agree", run_comparison.headline(result), is_fault(result)
    )
    page.histories = {
        run["name"]: (history, run["bad_steps"])
        for run, history in zip(result["runs"], result["histories"], strict=True)
    }
    differences = [
        (plain(each["name"], "dim"), *(plain(value or "none") for value in each["values"]))
        for each in result["differences"]
    ]
    runs = {f"Run on {run['name']}": run_comparison.rows_of(run) for run in result["runs"]}
    page.sections = _filled({**runs, "What differs": differences, "Environment": _environment(result)})
    page.closing = run_comparison.NEXT * page.is_fault
    return page


def _of_log(result: Json) -> Page:
    cause = next((suspect["cause"] for suspect in result["suspects"]), None)
    page = Page(f"suspect: {cause}" if cause else result["status"], result["summary"], is_fault(result), cause)
    page.facts, page.sections = log_diagnosis.facts(result), _filled({**log_diagnosis.sections(result), "More": []})
    curve = result["curve"]
    history = {"step": [point["step"] for point in curve], "loss": [point["loss"] for point in curve]}
    page.histories = {"": (history, [point["step"] for point in curve if point["bad"]])} if curve else {}
    return page


def _of_burn(result: Json) -> Page:
    page = Page(burn_test.headline(result), result["summary"], is_fault(result), result["cause"])
    page.sections = _filled({**burn_test.sections(result, every_check=True), "Environment": _environment(result)})
    return page


def _filled(sections: Mapping[str, Iterable[tuple[Text, ...]]]) -> dict[str, Rows]:
    listed = {title: [row for row in content if any(row)] for title, content in sections.items()}
    return {title: content for title, content in listed.items() if content}
