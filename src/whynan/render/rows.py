"""A finding as rows of text, for the terminal, the page and Markdown alike."""

import os
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from whynan.base.schema import Json, Report, Saved, finding_of
from whynan.base.shell import command_line
from whynan.probe.core.base.formats import Finding
from whynan.render import heal_summary, records
from whynan.render.console import count, near, plain

RANKS = "Ranks, before their gradients were merged"
APPLYING = "To apply the first fix"
HEALING = "Healing, and the edits that would make it permanent"
_OUTCOMES = {"finite": ("sound", "green"), "nonfinite": ("broken", "red"), "not_run": ("not run", "yellow")}
_MOST_OPERANDS = 5
_MOST_SAMPLES = 12
_MOST_RANKS = 8


def headline(finding: Finding) -> str:
    return "cause: unknown" if finding["cause"] == "unknown" else f"cause: {finding['cause']} ({finding['confidence']})"


def experiments(report: Report) -> Iterator[tuple[Text, ...]]:
    for done in finding_of(report)["experiments"]:
        yield plain(done["name"]), Text(*_OUTCOMES[done["outcome"]]), plain(done["detail"])
    if report["activity"]:
        yield Text("the rest"), Text(*_OUTCOMES["not_run"]), plain(f"it ended while {report['activity']}")


def moment(finding: Finding) -> str:
    """In the numbers that the script's own log has. Updates are counted from 0, as steps are."""
    progress = finding.get("progress") or {}
    accumulation, updates = progress.get("accumulation"), finding["updates"]
    if accumulation:
        text = f"update {updates}, pass {accumulation['pass']} of {accumulation['passes']}"
    else:
        text = f"step {finding['step']}" + f" (after {count(updates, 'update')})" * (updates != finding["step"])
    counters = [f"{name} {progress[name]:.10g}" for name in ("epoch", "global_step") if progress.get(name) is not None]
    return text + f" ({', '.join(counters)})" * bool(counters)


def _last_loss(finding: Finding) -> str | None:
    accumulation = (finding.get("progress") or {}).get("accumulation")
    if not accumulation or accumulation["last_loss"] is None:
        return None
    loss, passes = accumulation["last_loss"], accumulation["passes"]
    return f"update {finding['updates'] - 1} had {loss:.4g} over its {passes} passes, or {loss / passes:.4g} a pass"


def facts(finding: Finding) -> Iterator[tuple[Text, ...]]:
    step = f"{moment(finding).removeprefix('step ')}, {finding['phase']}"
    op = finding["op"] and finding["op"] + (f" on {finding['device']}" if finding["device"] else "")
    lines_by_label: dict[str, list[Any]] = {
        "step": [f"{step}: {'the loss was ' * bool(finding.get('unstable'))}{finding['symptom']}"],
        "replica" if finding["replica"] is not None and not finding["host"] else "rank": [whose(finding)],
        "update" if finding.get("rule") != "state.eval-mode" else "eval": _place(
            finding if finding["surfaced"] else {}
        ),
        "op": [op],
        "module": [finding["module"]],
        "line": _place(finding["surfaced"] or finding),
        "inside": _place(finding["library"] or {}),
        "operands": finding["operands"][:_MOST_OPERANDS],
        "matrix": [_condition(finding["condition"])],
        "samples": [_samples(finding)],
        "records": [records.tally(finding)],
        "loss": [_last_loss(finding)],
        "history": [finding["growth"]],
        "weights": ["hit: some are not finite" if finding["weights_hit"] else "not hit"],
        "note": finding["remarks"],
        "caveat": [finding["approximate_replay"] and "the replay could only approximate the original step"],
    }
    for label, lines in lines_by_label.items():
        for number, line in enumerate(filter(None, lines)):
            is_code = number and label in ("line", "update", "eval", "inside")
            yield Text("" if number else label, "dim"), plain(line, "cyan" if is_code else "")


def whose(finding: Finding) -> str | None:
    if finding["rank"] is None:
        return None
    places = ", ".join(filter(None, (finding["host"], finding["device"], finding["device_uuid"])))
    return f"{finding['rank']}" + f" on {places}" * bool(places)


def ranks(report: Report, most: int = _MOST_RANKS) -> Iterator[tuple[Text, ...]]:
    def shown(number: float | str | None) -> str:
        return "not known" if number is None else f"{float(number):.4g}"

    def is_bad(row: Json) -> bool:
        return isinstance(row["loss"], str) or isinstance(row["gradient_norm"], str)

    rows = sorted(report["ranks"], key=lambda row: (row["rank"] != finding_of(report)["rank"], not is_bad(row)))
    for row in sorted(rows[:most], key=lambda row: row["rank"]):
        numbers = f"loss {shown(row['loss'])}, gradient norm {shown(row['gradient_norm'])}"
        yield plain(row["rank"]), plain(row["host"]), plain(numbers, "red" if is_bad(row) else "")
    size = report["world_size"] or 0
    if (left := size - len(rows[:most])) > 0:
        elsewhere = "; `whynan report` merges the folders of all machines" * (len(rows) < size)
        yield Text("..."), Text(), Text(f"{left:,} more{elsewhere}")


def _place(place: Saved) -> list[str]:
    if not place.get("file"):
        return []
    return [f"{near(place['file']).rpartition('site-packages' + os.sep)[2]}:{place['line']}", place["source"]]


def _condition(condition: Json | None) -> str | None:
    if condition is None:
        return None
    number = float(condition["number"])
    return f"condition number {number:.3g} in {condition['dtype']}, for {condition['op']} at {condition['site']}"


def capsule(saved: Json | None) -> Iterator[tuple[Text, ...]]:
    if saved is None:
        return
    if saved["path"] is None:
        yield Text("not saved", "yellow"), plain(saved["left_out"]["all"])
        return
    yield Text("replay", "dim"), plain(command_line("whynan", "replay", near(saved["path"])), "cyan")
    if saved["script"]:
        yield Text("alone", "dim"), plain(command_line("python", near(saved["script"])), "cyan")
    if "step" in saved["left_out"]:
        yield Text("op only", "dim"), plain(f"the whole step is left out: {saved['left_out']['step']}")


def _samples(finding: Finding) -> str | None:
    samples = finding["samples"]
    if not samples:
        return None
    listed = ", ".join(map(str, samples[:_MOST_SAMPLES])) + ", ..." * (len(samples) > _MOST_SAMPLES)
    return f"{listed} (of {finding['batch_size']}, counted from 0)"


def fixes(finding: Finding) -> Iterator[tuple[Text, ...]]:
    for fix in finding["fixes"]:
        if fix["verified"]:
            mark = Text("tried, works", "green")
        else:
            mark = Text("tried, not enough", "red") if fix["tried"] else Text("not tried", "yellow")
        yield mark, plain(fix["summary"])
        for line in fix["code"].split("\n") if fix["code"] else ():
            yield Text(), plain(line, "cyan")
        if fix["tried"] and not fix["verified"] and fix["detail"]:
            yield Text(), plain(fix["detail"], "dim")


def applying(report: Report) -> Iterator[tuple[Text, ...]]:
    if report.get("apply"):
        yield (plain(report["apply"], "cyan"),)


def actions(report: Report) -> Iterator[tuple[Text, ...]]:
    for action in report["heal"]["actions"] if report["heal"] else ():
        yield plain(action["cause"], "green"), plain(heal_summary.tally(action))
        if action["edit"]:
            yield Text(), plain(action["edit"], "cyan")
