"""A finding on one screen, and the line that closes a run."""

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from whynan.render import mended
from whynan.render.console import count, plain
from whynan.store import Json

_OUTCOMES = {"finite": ("sound", "green"), "nonfinite": ("broken", "red"), "not_run": ("not run", "yellow")}
_MOST_OPERANDS = 5
_MOST_SAMPLES = 12
_MOST_RANKS = 8


def saved_run(report: Json) -> RenderableType:
    closing = plain(f"whynan: {closing_line(report, None)}")
    return Group(finding_in_full(report), closing) if report["finding"] else closing


def finding_in_full(report: Json) -> RenderableType:
    from whynan.render import logged, stack

    parts = [Group(Text(), logged.diagnosis(report["log"]), Text()) if report["log"] else verdict(report)]
    if report["problems"]:
        parts += [Text("On this machine", "bold"), indented(stack.problems(report["problems"])), Text()]
    return Group(*parts)


def verdict(report: Json) -> RenderableType:
    finding = report["finding"]
    cause = finding["cause"] if finding["cause"] == "unknown" else f"{finding['cause']} ({finding['confidence']})"
    parts: list[RenderableType] = [
        Text(),
        Text.assemble(("whynan: ", "bold"), plain(f"cause: {cause}", "bold red")),
        indented(plain(finding["summary"], "bold")),
        Text(),
        indented(table(_facts(finding))),
    ]
    experiments = [
        (plain(done["name"]), Text(*_OUTCOMES[done["outcome"]]), plain(done["detail"]))
        for done in finding["experiments"]
    ]
    if report["activity"]:
        experiments.append(
            (Text("the rest"), Text(*_OUTCOMES["not_run"]), plain(f"it ended while {report['activity']}"))
        )
    sections: dict[str, Sequence[tuple[Text, ...]]] = {
        "Experiments": experiments,
        "Ranks, before their gradients were merged": list(_ranks(report)),
        "Fixes": list(_fixes(finding)),
        "Healing, and the edits that would make it permanent": list(_actions(report)),
        "Capsule (it holds weights and training data)": list(_capsule(finding["capsule"])),
    }
    for title, rows in sections.items():
        if rows:
            parts += [Text(), Text(title, "bold"), indented(table(rows))]
    return Group(*parts, Text())


def _facts(finding: Json) -> Iterator[tuple[Text, ...]]:
    step = f"{finding['step']}, {finding['phase']}"
    if finding["updates"] != finding["step"]:
        step += f" (after {count(finding['updates'], 'update')})"
    op = finding["op"] and finding["op"] + (f" on {finding['device']}" if finding["device"] else "")
    facts = {
        "step": [f"{step}: {finding['symptom']}"],
        "replica" if finding["replica"] is not None and not finding["host"] else "rank": [whose(finding)],
        "update": _place(finding if finding["surfaced"] else {}),
        "op": [op],
        "module": [finding["module"]],
        "line": _place(finding["surfaced"] or finding),
        "inside": _place(finding["library"] or {}),
        "operands": finding["operands"][:_MOST_OPERANDS],
        "matrix": [_condition(finding["condition"])],
        "samples": [_samples(finding)],
        "history": [finding["growth"]],
        "weights": ["hit: some are not finite" if finding["weights_hit"] else "not hit"],
        "note": finding["remarks"],
        "caveat": [finding["approximate_replay"] and "the replay could only approximate the original step"],
    }
    for label, lines in facts.items():
        for number, line in enumerate(filter(None, lines)):
            is_code = number and label in ("line", "update", "inside")
            yield Text("" if number else label, "dim"), plain(line, "cyan" if is_code else "")


def whose(finding: Json) -> str | None:
    if finding["rank"] is None:
        return None
    places = ", ".join(filter(None, (finding["host"], finding["device"], finding["device_uuid"])))
    return f"{finding['rank']}" + f" on {places}" * bool(places)


def _ranks(report: Json) -> Iterator[tuple[Text, ...]]:
    def shown(number: float | str | None) -> str:
        return "not known" if number is None else f"{float(number):.4g}"

    def is_bad(row: Json) -> bool:
        return isinstance(row["loss"], str) or isinstance(row["gradient_norm"], str)

    rows = sorted(report["ranks"], key=lambda row: (row["rank"] != report["finding"]["rank"], not is_bad(row)))
    for row in sorted(rows[:_MOST_RANKS], key=lambda row: row["rank"]):
        numbers = f"loss {shown(row['loss'])}, gradient norm {shown(row['gradient_norm'])}"
        yield plain(row["rank"]), plain(row["host"]), plain(numbers, "red" if is_bad(row) else "")
    left = (report["world_size"] or 0) - len(rows[:_MOST_RANKS])
    if left > 0:
        elsewhere = "; `whynan report` merges the folders of all machines" * (len(rows) < report["world_size"])
        yield Text("..."), Text(), Text(f"{left:,} more{elsewhere}")


def _place(place: Json) -> list[str]:
    if not place.get("file"):
        return []
    return [f"{_near(place['file']).rpartition('site-packages' + os.sep)[2]}:{place['line']}", place["source"]]


def _condition(condition: Json | None) -> str | None:
    if condition is None:
        return None
    number = float(condition["number"])
    return f"condition number {number:.3g} in {condition['dtype']}, for {condition['op']} at {condition['site']}"


def _capsule(saved: Json | None) -> Iterator[tuple[Text, ...]]:
    if saved is None:
        return
    if saved["path"] is None:
        yield Text("not saved", "yellow"), plain(saved["left_out"]["all"])
        return
    yield Text("replay", "dim"), plain(f"whynan replay {shlex.quote(_near(saved['path']))}", "cyan")
    if saved["script"]:
        yield Text("alone", "dim"), plain(f"python {shlex.quote(_near(saved['script']))}", "cyan")
    if "step" in saved["left_out"]:
        yield Text("op only", "dim"), plain(f"the whole step is left out: {saved['left_out']['step']}")


def _near(path: str) -> str:
    return str(Path(path).relative_to(os.getcwd())) if Path(path).is_relative_to(os.getcwd()) else path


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


def _actions(report: Json) -> Iterator[tuple[Text, ...]]:
    for action in report["heal"]["actions"] if report["heal"] else ():
        yield plain(action["cause"], "green"), plain(mended.tally(action))
        if action["edit"]:
            yield Text(), plain(action["edit"], "cyan")


def table(rows: Iterable[tuple[Text, ...]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        while len(grid.columns) < len(row):
            grid.add_column(overflow="fold", no_wrap=len(grid.columns) < len(row) - 1)
        grid.add_row(*row)
    return grid


def indented(content: RenderableType) -> Padding:
    return Padding(content, (0, 0, 0, 2), expand=False)


def closing_line(report: Json, saved: Path | OSError | None) -> str:
    steps = count(report["steps_watched"], "step")
    sentences = []
    if report["log"]:
        sentences.append(_of_log(report, steps))
    elif report["status"] == "unwatched":
        seen = f"only {steps} watched" if report["steps_watched"] else "no training step was seen"
        sentences.append(f"{seen}: {report['unwatched_because']}.")
    elif report["status"] == "healthy":
        skipped = f" (the loss scaler overflowed in {report['skipped_steps']:,})" * bool(report["skipped_steps"])
        steps = f"{'' if report['complete'] else 'the first '}{steps}{_on_ranks(report)}"
        sentences.append(f"no harmful NaN or Inf in {steps}{skipped}.")
        if report["exit_status"]:
            sentences.append("The command did not succeed, for a reason that whynan did not see.")
        sentences += report["notes"]
        sentences += [
            f"In force: {each['summary']} {each.get('edit', '')}".strip() for each in report.get("remedies", ())
        ]
    elif report["heal"] and not (report["stopped"] or report["activity"]):
        sentences += mended.closing(report)
    elif report["stopped"] or report["activity"]:
        sentences.append(f"the run ended at step {report['finding']['step']}.")
        if report["heal"] and report["heal"]["refusal"]:
            sentences.append(f"It was not healed: {report['heal']['refusal']}.")
        if report["finding"]["cause"] in ("unknown", "hardware") and not report["finding"]["weights_hit"]:
            sentences.append("With --no-stop, whynan compares several bad steps.")
    else:
        sentences.append(f"{report['bad_step_count']:,} of {steps} were bad, from step {report['finding']['step']}.")
    if report["hearsay"] and saved is not None:
        finding = report["finding"]
        where = f" on rank {whose(finding)}" * (finding["rank"] is not None)
        sentences.append(f"Another rank's output has the full verdict{where}: {finding['cause']}. {finding['summary']}")
    if report["activity"]:
        partial = [note for note in report["notes"] if "partial" in note]
        sentences += partial[:1] or ["The diagnosis was cut short, so this report is partial."]
    if report["finding"] and report["finding"]["recurrence"]:
        sentences.append(report["finding"]["recurrence"]["shared"])
    if isinstance(saved, OSError):
        sentences.append(f"The report could not be written: {saved.strerror}.")
    elif saved and (report["finding"] or report["probe_failure"]):
        sentences.append(f"Report: {saved}")
    return " ".join(sentences)


def _on_ranks(report: Json) -> str:
    seen, size = len(report["ranks"]), report["world_size"]
    return "" if size is None else f" on {size:,} ranks" if seen == size else f" on {seen:,} of {size:,} ranks"


def _of_log(report: Json, steps: str) -> str:
    if report["finding"]:
        return f"{'stopped the run' if report['stopped'] else 'the run has ended'}. Only its output could be watched."
    warning = " It looks unwell all the same: give it to `whynan log`." * (report["log"]["status"] == "warning")
    return f"only the command's output could be watched. Its loss was finite in {steps}.{warning}"
