"""Merge the evidence of a run's processes into report.json."""

import os
import re
from pathlib import Path, PurePath
from typing import Literal, cast

from whynan import __version__
from whynan.base.schema import REPORT_FORMAT, Json, Report, Saved
from whynan.probe.core.base.evidence import FRAMEWORK_MARK, UNSAVED_MARK
from whynan.probe.core.base.formats import Evidence, Finding
from whynan.probe.core.base.stop_policy import FOUND_EXIT_STATUS
from whynan.probe.core.stop.rescue_parts import INDEX_NAME
from whynan.report import healing

_NOTHING: Saved = {}
_FRAMEWORKS = {"torch": "PyTorch", "tensorflow": "TensorFlow", "megengine": "MegEngine", "jax": "JAX"}


def build_report(processes: list[Evidence], marks: set[str], command: list[str], exit_status: int | None) -> Report:
    """`exit_status` is None while the command runs."""
    guilty = min((p for p in processes if p["finding"]), key=_precedence, default=None)
    main: Saved = guilty or max(processes, key=lambda p: p["steps"], default=_NOTHING)
    failure = _failure_in(processes)
    steps = _count(processes, "steps")
    # Evidence without "stopped" is from a release that ended the process at its finding.
    is_complete = all(p["finished"] or (p["finding"] and p.get("stopped", True)) for p in processes)
    # The probe ends a process with this status, even when it cannot write down why.
    is_lost = exit_status == FOUND_EXIT_STATUS and not guilty and not (processes and is_complete)
    found = "unstable" if guilty and guilty["finding"] and guilty["finding"].get("unstable") else "nonfinite"
    status = found if guilty else "healthy" if steps and not failure and not is_lost else "unwatched"
    reason = next(filter(None, (p.get("stopped") for p in processes)), None)
    heal, rescue = healing.merge(processes, main), _rescue(processes, main)
    if status == "healthy" and heal and heal["actions"]:
        status = "healed" if heal["check"]["loss_finite"] and heal["check"]["weights_finite"] else "nonfinite"
    return {
        "format": REPORT_FORMAT,
        "whynan": __version__,
        "status": status,
        "steps_watched": steps,
        "updates": _count(processes, "updates"),
        "skipped_steps": _count(processes, "skipped_steps"),
        "bad_steps": main.get("bad_steps", []),
        "bad_step_count": main.get("bad_step_count", 0),
        "finding": main.get("finding") or healing.first_finding(processes),
        "heal": heal,
        "remedies": [],
        "apply": None,
        "stopped": reason is not None,
        "stopped_because": reason,
        "dead": any(p.get("dead") for p in processes),
        "weights_finite": all(p.get("weights_finite", True) for p in processes),
        "rescue": rescue,
        "suspects": None,
        "kept_checkpoints": {path: copy for p in processes for path, copy in p.get("kept_checkpoints", {}).items()},
        "activity": main.get("activity"),
        "unwatched_because": _why_unwatched(marks, failure, exit_status) if status == "unwatched" else None,
        # A process that was killed has steps beyond those that it last wrote down.
        "complete": is_complete and not main.get("activity"),
        "world_size": main["rank"]["size"] if main.get("rank") else None,
        "ranks": _ranks(processes, main),
        # Another machine's rank made the finding, and its launcher shows it in full.
        "hearsay": main.get("hearsay", False),
        "probe_failure": failure,
        "notes": merged_notes([p["notes"] for p in processes]) + _unfinished(processes, rescue),
        "command": command,
        "exit_status": exit_status,
        "environment": main.get("environment"),
        "random_marks": main.get("random_marks"),
        "log": None,
        "problems": [],
        "history": main.get("history"),
    }


def _precedence(process: Evidence) -> tuple[bool, bool, float]:
    return bool(process["finding"] and process["finding"].get("unstable")), process["hearsay"], process["found_at"] or 0


def _rescue(processes: list[Evidence], main: Saved) -> Json | None:
    by_urgency = sorted(processes, key=lambda p: (not p.get("stopped"), not p.get("dead"), p is not main))
    rescue = next(filter(_is_whole, (p.get("rescue") for p in by_urgency)), None)
    # The output folder holds `runs`, which holds the run's folder; and `rescues`, which holds the job's.
    return rescue and {**rescue, "path": "/".join(PurePath(rescue["path"]).parts[-3:])}


def _is_whole(rescue: Json | None) -> bool:
    """A rank that wrote its part early may never learn that the others did."""
    return rescue is not None and (not rescue.get("sharded") or os.path.isfile(Path(rescue["path"], INDEX_NAME)))


def merged_notes(by_process: list[list[str]]) -> list[str]:
    """Each rank of a job may say the same in its own numbers. The first one speaks for all."""
    speakers: dict[str, int] = {}
    kept = (
        note
        for at, notes in enumerate(by_process)
        for note in notes
        if speakers.setdefault(re.sub(r"(?<= )-?\d[\d.,e+-]*", "", note), at) == at
    )
    return list(dict.fromkeys(kept))


def _unfinished(processes: list[Evidence], rescue: Json | None) -> list[str]:
    begun = None if rescue else next(filter(None, (p.get("rescue") for p in processes)), None)
    return [f"No rescue file is complete: {begun['path']} lacks some rank's part."] if begun else []


def _failure_in(processes: list[Evidence]) -> Json | None:
    """A library may import a second framework and never use it. That one's probe does not matter."""
    training = {(p["host"], p["pid"]) for p in processes if p["steps"]}
    failed = (p for p in processes if p["failure"] and (p["steps"] or (p["host"], p["pid"]) not in training))
    return next((p["failure"] for p in failed), None)


def needs_log(processes: list[Evidence], is_tapped: bool) -> bool:
    """What the probe sees outranks what a log says."""
    if not processes:
        return is_tapped
    return _failure_in(processes) is not None and not any(p["finding"] for p in processes)


def _count(processes: list[Evidence], field: Literal["steps", "updates", "skipped_steps"]) -> int:
    """The ranks of a job take each step together. Other processes take their own."""
    jobs: dict[str | None, int] = {}
    for process in filter(_is_rank, processes):
        jobs[process["rank"]["job"]] = max(jobs.get(process["rank"]["job"], 0), process[field])
    return sum(jobs.values()) + sum(int(process[field]) for process in processes if not _is_rank(process))


def _is_rank(process: Evidence) -> bool:
    return process["rank"] is not None


def _ranks(processes: list[Evidence], main: Saved) -> list[Json]:
    job = (main.get("rank") or {}).get("job")
    rows = [
        {
            "rank": process["rank"]["rank"],
            "host": process["host"],
            "devices": process["environment"].get("devices", []),
            "steps": process["steps"],
            **(process["rank"]["own"] or {"loss": None, "gradient_norm": None}),
        }
        for process in filter(_is_rank, processes)
        if process["rank"]["job"] == job
    ]
    return sorted(rows, key=lambda row: row["rank"])


def with_stack_problems(report: Report) -> Report:
    """Add what is wrong with this machine, where it bears on the finding."""
    finding = report["finding"]
    if finding is None or report["hearsay"]:
        return report
    from whynan.stack import audit

    return {
        **report,
        "problems": audit.bearing_on(audit.audit_run(report["environment"]), finding["cause"], finding["op"]),
    }


def with_log(report: Report, log: Json) -> Report:
    """For a command that the probe did not watch: what its output showed."""
    if log["status"] == "unreadable":
        return {**report, "unwatched_because": f"{report['unwatched_because']}, and its output showed no loss"}
    if report["probe_failure"] and log["status"] != "nonfinite":
        return {**report, "unwatched_because": f"{report['unwatched_because']}. The losses that it printed were finite"}
    report = {**report, "status": "healthy", "steps_watched": log["steps_read"], "unwatched_because": None, "log": log}
    if log["status"] != "nonfinite":
        return report
    suspect = next(iter(log["suspects"]), {"cause": "unknown", "because": "The log does not say why."})
    finding = {
        **dict.fromkeys(
            ("phase", "op", "module", "file", "line", "rank", "samples", "records", "recurrence", "capsule", "rule")
        ),
        # A log allows no experiment.
        "cause": suspect["cause"],
        "confidence": "possible",
        "summary": suspect["because"],
        "step": log["first_bad_step"],
        "experiments": [],
        "fixes": [],
    }
    return with_stack_problems({**report, "status": "nonfinite", "finding": cast(Finding, finding)})


def _why_unwatched(marks: set[str], failure: Json | None, exit_status: int | None) -> str:
    if exit_status == FOUND_EXIT_STATUS and not failure and "python" in marks:
        return "the run was stopped, but its evidence could not be written"
    if failure:
        return "whynan's probe failed, and the rest of the run was not watched"
    if UNSAVED_MARK in marks:
        return "the probe could not write its evidence"
    imported = [name for module, name in _FRAMEWORKS.items() if FRAMEWORK_MARK + module in marks]
    if imported:
        ending = "the command failed first" if exit_status else "the script never computed a gradient"
        ending += " inside jax.jit" * (imported == ["JAX"] and not exit_status)
        ending += " (those of torch.func are not seen)" * (imported == ["PyTorch"] and not exit_status)
        return f"{' and '.join(imported)} {'were' if imported[1:] else 'was'} imported, but {ending}"
    if "python" in marks:
        return f"the script imported none of {', '.join(_FRAMEWORKS.values())}"
    if "old-python" in marks:
        return "its Python is older than 3.8"
    return "no Python process loaded the probe (-I, -E, -S, a cleared PYTHONPATH or a container keeps it out)"
