"""How a run with a finding ended, and what is left to go on from."""

from rich.text import Text

from whynan.base.schema import Report, finding_of
from whynan.render.console import count, plain


def death(report: Report) -> str:
    state = "its updates are all being skipped" if report["weights_finite"] else "its weights are no longer finite"
    return " ".join([f"the run is dead: {state}.", *_rescued(report)])


def outcome(report: Report) -> list[str]:
    """Reports of earlier releases lack the fields that are read with `get`."""
    step, steps = finding_of(report)["step"], count(report["steps_watched"], "step")
    if report.get("stopped_because"):
        sentences = [f"stopped the run after {steps}: {report['stopped_because']}."]
    elif report["status"] == "unstable":
        sentences = [f"the run blew up at step {step} of {steps}, and did not recover. Its weights are finite."]
    elif not report["bad_step_count"] and not report["activity"]:
        sentences = [f"no training step was bad in {steps}, but {finding_of(report)['symptom']}."]
    elif report["stopped"] or report["activity"]:
        sentences = [f"the run ended at step {step}."]
    else:
        first = min([step, *report["bad_steps"]])
        sentences = [f"{report['bad_step_count']:,} of {steps} were bad, from step {first}."]
        if report.get("weights_finite") is False:
            sentences.append("It ended with weights that are not finite.")
        elif report.get("dead"):
            sentences.append("Its last updates were all skipped.")
    if report["heal"] and report["heal"]["refusal"]:
        sentences.append(f"It was not healed: {report['heal']['refusal']}.")
    if report["stopped"] and report["bad_step_count"] == 1 and finding_of(report)["cause"] in ("unknown", "hardware"):
        sentences.append("In a run that goes on, whynan compares several bad steps.")
    sentences += [
        note
        for note in report["notes"]
        if note.startswith(("No rescue file", "Earlier, ", "The unfinished", "The records of", "Then matinv"))
    ]
    for path, copy in report.get("kept_checkpoints", {}).items():
        sentences.append(f"The script then replaced or deleted {path}; the old one is kept as {copy}.")
    if suspects := report.get("suspects"):
        sentences.append(f"The hosts and cards for a scheduler to exclude are in {suspects['file']}.")
    return sentences + _rescued(report)


def _rescued(report: Report) -> list[str]:
    rescue = report.get("rescue")
    if not rescue:
        return []
    if report["finding"] and report["finding"].get("onset"):
        return [
            f"The weights from before the blow-up, after {count(rescue['updates'], 'update')}, are in the rescue file."
        ]
    return [f"The last finite weights, from after {count(rescue['updates'], 'update')}, are in the rescue file."]


def load_lines(report: Report) -> list[Text]:
    """Each is printed as it is, so that it can be pasted."""
    rescue, command = report.get("rescue"), report.get("apply")
    sections = {
        "To apply the first fix:": command and [command],
        "To resume from the rescue file:": rescue and rescue["load"],
    }
    return [
        line
        for title, lines in sections.items()
        if lines
        for line in (Text(f"  {title}", "dim"), *(plain(f"    {each}", "cyan") for each in lines))
    ]
