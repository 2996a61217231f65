"""The object that `whynan log --json` prints."""

from collections.abc import Iterable

from whynan.base.schema import Json
from whynan.logs.fields import Line
from whynan.logs.findings import Finding, find
from whynan.logs.parser import Parser
from whynan.logs.suspects import Clue, Evidence
from whynan.probe.core.base.evidence import masked

_MOST_SUSPECTS = 4
_LONGEST_QUOTE = 300
_RUN = ("whynan run train.py ARGS", "Catches the failing step and experiments on it.")
_NEXT = {
    "hardware": ("whynan burn", "Tests the card against known answers."),
    "distributed": ("whynan burn", "Tests the copies between devices. Also try training on one device."),
    "backend": ("whynan env", "Checks that the driver, CUDA and the framework suit the card."),
}
_LINT = "whynan dataset PATH"
_NEXT_FOR_DARKNET = {
    "data": (_LINT, "Checks the labels and the images."),
    "divergence": (_LINT, "Checks burn_in and the rate in the cfg. Lower learning_rate, and train again."),
}


def diagnose(parser: Parser, has_skimmed: bool) -> Json:
    history, finding = parser.history, find(parser)
    saw_loss = bool(history.loss.sound_before or history.recent or history.held_out.sound_before)
    result: Json = {
        "format": 1,
        "status": "healthy" if saw_loss else "unreadable",
        "summary": "Every loss in the log is finite." if saw_loss else "No loss was found in the log.",
        "first_bad_step": None,
        "epoch": None,
        "pattern": "healthy" if saw_loss else None,
        "line": None,
        "steps_read": history.steps,
        "curve": [{"step": step, "loss": loss, "bad": is_bad} for step, loss, is_bad in history.curve.points],
        "suspects": [],
        "ruled_out": [],
        "notes": _notes(parser, finding, has_skimmed),
        "problems": [],
        "next": None if saw_loss else _command(_RUN[0], "Watches the loss and the gradients, with no log needed."),
    }
    return masked(result | _explained(parser, finding)) if finding else result


def _explained(parser: Parser, finding: Finding) -> Json:
    from whynan.stack.audit import audit_text, bearing_on

    evidence = Evidence(parser, finding)
    clues, ruled_out = evidence.clues(), list(evidence.ruled_out())
    audited = audit_text("\n".join(parser.signs.banner))
    for cause in ("backend", "hardware"):
        errors = [problem for problem in bearing_on(audited, cause, None) if problem["severity"] == "error"]
        clues += [Clue(cause, 72, problem["summary"]) for problem in errors[:1]]
    suspects = _ranked(clues) or _ranked([Clue("unknown", 0, "The log shows too little of what led up to it.")])
    bearing = [problem for suspect in suspects for problem in bearing_on(audited, suspect["cause"], None)]
    cause, reading = suspects[0]["cause"], finding.onset.reading
    is_darknet = parser.darknet.iterations or parser.darknet.head_lines
    fallback = _NEXT_FOR_DARKNET.get(cause, _NEXT["backend"]) if is_darknet else _RUN
    return {
        "status": finding.status,
        "summary": finding.summary,
        "first_bad_step": reading.step,
        "epoch": reading.epoch,
        "pattern": finding.pattern,
        "line": _quoted([finding.line])[0],
        "suspects": suspects,
        "ruled_out": _ranked(ruled_out),
        "problems": [problem for problem in audited if problem in bearing],
        "next": _command(*_NEXT.get(cause, fallback)),
    }


def _ranked(clues: list[Clue]) -> list[Json]:
    by_cause: dict[str, list[Clue]] = {}
    for clue in sorted(clues, key=lambda clue: -clue.weight):
        by_cause.setdefault(clue.cause, []).append(clue)
    return [
        {
            "cause": cause,
            "because": " ".join(clue.because for clue in own[:2]),
            "lines": _quoted(line for clue in own[:2] for line in clue.lines),
        }
        for cause, own in list(by_cause.items())[:_MOST_SUSPECTS]
    ]


def _quoted(lines: Iterable[Line | None]) -> list[Json]:
    distinct = sorted(dict.fromkeys(filter(None, lines)), key=lambda line: line.number)
    # Masked before it is cut, since half a secret may no longer look like one.
    return [{"number": line.number, "text": masked(line.text)[:_LONGEST_QUOTE]} for line in distinct]


def _command(command: str, why: str) -> Json:
    return {"command": command, "why": why}


def _notes(parser: Parser, finding: Finding | None, has_skimmed: bool) -> list[str]:
    history, notes = parser.history, []
    if finding and finding.onset.reading.counts_epochs:
        notes.append("The log has one line an epoch, so the step given is the epoch.")
    if finding and finding.status == "nonfinite" and not finding.pattern and not finding.onset.before:
        notes.append("No finite loss comes before this line, so the fault may have begun earlier.")
    if finding and parser.placeholder and not history.recent:
        notes.append("Under manual optimisation, Lightning 1.x shows loss=nan even when the loss is finite.")
    if parser.darknet.empty_head and parser.darknet.saw_objects:
        notes.append("NaN on a line with count: 0 is harmless: no object fell to that head.")
    if not finding and (parser.signs.scaler.last or history.vanished.first or history.gradient.first):
        notes.append("Some steps overflowed. With a loss scaler that is normal, at start-up and now and then.")
    if history.schedule.gap:
        notes.append("The validation loss is NaN between regular evaluations. That was read as not measured.")
    if parser.table.has_unnamed_series and not history.steps:
        notes.append("The file does not name its metric. If it is the loss, put `loss` in the file's name.")
    if has_skimmed:
        notes.append("Long stretches with no new kind of line were sampled for the curve and the count of steps.")
    return notes
