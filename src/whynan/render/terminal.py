"""A finding on one screen, and the line that closes a run."""

import os
from collections.abc import Iterator
from pathlib import Path

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from whynan.render.console import count, plain
from whynan.store import Json

_OUTCOMES = {"finite": ("finite", "green"), "nonfinite": ("not finite", "red"), "not_run": ("not run", "yellow")}
_MOST_OPERANDS = 4
_MOST_SAMPLES = 12


def verdict(report: Json) -> RenderableType:
    finding = report["finding"]
    cause = finding["cause"] if finding["cause"] == "unknown" else f"{finding['cause']} ({finding['confidence']})"
    parts: list[RenderableType] = [
        Text(),
        Text.assemble(("whynan: ", "bold"), plain(f"cause: {cause}", "bold red")),
        _indented(plain(finding["summary"], "bold")),
        Text(),
        _indented(_table(_facts(finding))),
    ]
    experiments = [
        (plain(done["name"]), Text(*_OUTCOMES[done["outcome"]]), plain(done["detail"]))
        for done in finding["experiments"]
    ]
    if report["activity"] and report["exit_status"] is not None:
        experiments.append(
            (Text("the rest"), Text(*_OUTCOMES["not_run"]), plain(f"it ended while {report['activity']}"))
        )
    for title, rows in (("Experiments", experiments), ("Fixes", list(_fixes(finding)))):
        if rows:
            parts += [Text(), Text(title, "bold"), _indented(_table(iter(rows)))]
    return Group(*parts, Text())


def _facts(finding: Json) -> Iterator[tuple[Text, ...]]:
    step = f"{finding['step']}, {finding['phase']}"
    if finding["updates"] != finding["step"]:
        step += f" (after {count(finding['updates'], 'update')})"
    op = finding["op"] and finding["op"] + (f" on {finding['device']}" if finding["device"] else "")
    facts = {
        "step": [f"{step}: {finding['symptom']}"],
        "op": [op],
        "module": [finding["module"]],
        "line": _place(finding),
        "surfaced": _place(finding["surfaced"] or {}),
        "inside": _place(finding["library"] or {}),
        "operands": finding["operands"][:_MOST_OPERANDS],
        "samples": [_samples(finding)],
        "history": [finding["growth"]],
        "weights": ["hit: some are not finite" if finding["weights_hit"] else "not hit"],
        "caveat": [finding["approximate_replay"] and "the replay could only approximate the original step"],
    }
    for label, lines in facts.items():
        for number, line in enumerate(filter(None, lines)):
            is_code = number and label in ("line", "surfaced", "inside")
            yield Text("" if number else label, "dim"), plain(line, "cyan" if is_code else "")


def _place(place: Json) -> list[str]:
    if not place.get("file"):
        return []
    file = Path(place["file"])
    if file.is_relative_to(os.getcwd()) and "site-packages" not in file.parts:
        file = file.relative_to(os.getcwd())
    return [f"{str(file).rpartition('site-packages' + os.sep)[2]}:{place['line']}", place["source"]]


def _samples(finding: Json) -> str | None:
    samples = finding["samples"]
    if not samples:
        return None
    listed = ", ".join(map(str, samples[:_MOST_SAMPLES])) + ", ..." * (len(samples) > _MOST_SAMPLES)
    return f"{listed} (of {finding['batch_size']}, counted from 0)"


def _fixes(finding: Json) -> Iterator[tuple[Text, ...]]:
    for fix in finding["fixes"]:
        if fix["verified"]:
            mark = Text("tried, works", "green")
        else:
            mark = Text("tried, not enough", "red") if fix["tried"] else Text("not tried", "yellow")
        yield mark, plain(fix["summary"])
        if fix["code"]:
            yield Text(), plain(fix["code"], "cyan")


def _table(rows: Iterator[tuple[Text, ...]]) -> Table:
    table = Table.grid(padding=(0, 2))
    for row in rows:
        while len(table.columns) < len(row):
            table.add_column(overflow="fold", no_wrap=len(table.columns) < len(row) - 1)
        table.add_row(*row)
    return table


def _indented(content: RenderableType) -> Padding:
    return Padding(content, (0, 0, 0, 2), expand=False)


def closing_line(report: Json, saved: Path | OSError) -> str:
    steps = count(report["steps_watched"], "step")
    sentences = []
    if report["status"] == "unwatched":
        seen = f"only {steps} watched" if report["steps_watched"] else "no training step was seen"
        sentences.append(f"{seen}: {report['unwatched_because']}.")
    elif report["status"] == "healthy":
        skipped = f" ({report['skipped_steps']:,} overflowed and were skipped)" * bool(report["skipped_steps"])
        sentences.append(f"no harmful NaN or Inf in {'' if report['complete'] else 'the first '}{steps}{skipped}.")
        if report["exit_status"]:
            sentences.append("The command did not succeed, for a reason that whynan did not see.")
        sentences += report["notes"]
    elif report["stopped"]:
        sentences.append(f"the run ended at step {report['finding']['step']}.")
    else:
        sentences.append(f"{report['bad_step_count']:,} of {steps} were bad, from step {report['finding']['step']}.")
    if isinstance(saved, OSError):
        sentences.append(f"The report could not be written: {saved.strerror}.")
    elif report["finding"] or report["probe_failure"]:
        sentences.append(f"Report: {saved}")
    return " ".join(sentences)
