"""A finding on one screen, and the line that closes a run."""

from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from whynan.base.schema import Json, Report, finding_of
from whynan.render import ending, heal_summary, manual, records, rows
from whynan.render.console import count, plain
from whynan.render.log_curve import curve
from whynan.render.tables import indented, table, titled


def saved_run(report: Report) -> RenderableType:
    closing = plain(f"whynan: {closing_line(report, None)}")
    if report["finding"]:
        return Group(finding_in_full(report), closing, *ending.load_lines(report))
    return Group(*_loss_so_far(report["history"] or {}), closing)


def _loss_so_far(history: Json) -> list[Text]:
    pairs = zip(history.get("step", ()), history.get("loss", ()), strict=True)
    points = [{"step": step, "loss": loss, "bad": False} for step, loss in pairs if isinstance(loss, int | float)]
    return [Text("Loss", "bold"), *curve(points), Text()] if len(points) > 1 else []


def finding_in_full(report: Report) -> RenderableType:
    from whynan.render import log_diagnosis, stack

    parts = [Group(Text(), log_diagnosis.diagnosis(report["log"]), Text()) if report["log"] else verdict(report)]
    if report["problems"]:
        parts += [Text("On this machine", "bold"), indented(stack.problems(report["problems"])), Text()]
    return Group(*parts)


def verdict(report: Report) -> RenderableType:
    finding = finding_of(report)
    parts: list[RenderableType] = [
        Text(),
        Text.assemble(("whynan: ", "bold"), plain(rows.headline(finding), "bold red")),
        indented(plain(finding["summary"], "bold")),
        Text(),
        indented(table(rows.facts(finding))),
    ]
    sections = {
        records.TITLE: records.rows(finding),
        "Experiments": rows.experiments(report),
        rows.RANKS: rows.ranks(report),
        "Fixes": rows.fixes(finding),
        rows.HEALING: rows.actions(report),
        "Capsule (it holds weights and training data)": rows.capsule(finding["capsule"]),
    }
    return Group(
        *parts, *titled(sections), Text(), Text.assemble(("More: ", "dim"), manual.link(finding["cause"])), Text()
    )


def probe_failure(report: Report) -> str:
    return (
        f"the probe failed and has switched itself off ({report['probe_failure']['summary']}). "
        "This is a fault in whynan, not in your script; report.json has the traceback."
    )


def closing_line(report: Report, saved: Path | OSError | None) -> str:
    steps = count(report["steps_watched"], "step")
    sentences = []
    if report["log"]:
        sentences.append(_of_log(report, steps))
    elif report["status"] == "unwatched":
        seen = f"only {steps} watched" if report["steps_watched"] else "no training step was seen"
        sentences += [f"{seen}: {report['unwatched_because']}.", *report["notes"]]
    elif report["status"] == "healthy":
        skipped = f" (the loss scaler overflowed in {report['skipped_steps']:,})" * bool(report["skipped_steps"])
        steps = f"{'' if report['complete'] else 'the first '}{steps}{_on_ranks(report)}"
        sentences.append(f"no harmful NaN or Inf in {steps}{skipped}.")
        if report["exit_status"]:
            sentences.append("The command did not succeed, for a reason that whynan did not see.")
        sentences += report["notes"]
        sentences += [
            f"In force: {each['summary']} {each.get('edit', '')}".strip()
            for each in report.get("remedies", ())
            if not any(note.startswith(f"The records of {each.get('dataset')} ") for note in report["notes"])
        ]
    elif report["heal"] and report["heal"]["actions"] and not _has_standing_finding(report):
        sentences += heal_summary.closing(report)
    else:
        sentences += ending.outcome(report)
    if report["hearsay"] and saved is not None:
        finding = finding_of(report)
        where = f" on rank {rows.whose(finding)}" * (finding["rank"] is not None)
        sentences.append(f"Another rank's output has the full verdict{where}: {finding['cause']}. {finding['summary']}")
    if report["activity"]:
        partial = [note for note in report["notes"] if "partial" in note]
        sentences += partial[:1] or ["The diagnosis was cut short, so this report is partial."]
    if report["finding"] and (recurrence := report["finding"]["recurrence"]):
        sentences.append(recurrence["shared"])
    if isinstance(saved, OSError):
        sentences.append(f"The report could not be written: {saved.strerror}.")
    elif saved and (report["finding"] or report["probe_failure"]):
        sentences.append(f"Report: {saved}")
    return " ".join(sentences)


def _has_standing_finding(report: Report) -> bool:
    return bool(report["stopped"] or report["activity"] or report["heal"]["refusal"])


def _on_ranks(report: Report) -> str:
    seen, size = len(report["ranks"]), report["world_size"]
    return "" if size is None else f" on {size:,} ranks" if seen == size else f" on {seen:,} of {size:,} ranks"


def _of_log(report: Report, steps: str) -> str:
    if report["finding"]:
        return f"{'stopped the run' if report['stopped'] else 'the run has ended'}. Only its output could be watched."
    warning = " It looks unwell all the same: give it to `whynan log`." * (report["log"]["status"] == "warning")
    return f"only the command's output could be watched. Its loss was finite in {steps}.{warning}"
