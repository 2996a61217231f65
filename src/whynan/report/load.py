"""Open what earlier runs left on disk, on one machine or several, as one report."""

import json
from pathlib import Path
from typing import cast

from whynan.base.errors import UsageError
from whynan.base.schema import REPORT_FORMAT, Json
from whynan.probe.core.base import evidence
from whynan.probe.core.base.formats import Evidence
from whynan.report.build import build_report
from whynan.report.run_folder import REPORT_NAME

_MOST_FILE_BYTES = 256 << 20
# What only the launcher knew.
_OF_THE_LAUNCH = ("command", "exit_status", "stopped", "problems")


def open_report(places: list[Path]) -> Json:
    if len(places) == 1 and not places[0].is_dir():
        return load_report(places[0])
    runs = list(dict.fromkeys(run.resolve() for place in places for run in _runs_in(place)))
    if len(runs) > 1 and not set.intersection(*map(_jobs_of, runs)):
        raise UsageError("These folders are not from one job. To set two runs side by side, use `whynan compare`.")
    launches = [load_report(run) for run in runs if (run / REPORT_NAME).exists()]
    if len(runs) == len(launches) == 1 and (launches[0].get("exit_status") is not None or "kind" in launches[0]):
        return launches[0]
    files = [file for run in runs for file in sorted(run.glob(f"*{evidence.SUFFIX}"))]
    if not files:
        raise UsageError(f"There is no report or evidence in {runs[0]}.")
    processes = [cast(Evidence, load_json(file, "evidence", evidence.FORMAT)) for file in files]
    report = dict(build_report(processes, set(), [], None))
    report["suspects"] = next(filter(None, (each.get("suspects") for each in launches)), None)
    launch = min(launches, key=lambda each: each["hearsay"], default=None)
    return {**report, **{field: launch[field] for field in _OF_THE_LAUNCH}} if launch else report


def _runs_in(place: Path) -> list[Path]:
    """An output folder stands for its latest run, and for any others of the same job."""
    if not place.is_dir():
        raise UsageError(f"{place} is not a folder." if place.exists() else f"There is no folder {place}.")
    runs = [run for run in place.glob("runs/*") if any(run.glob(f"*{evidence.SUFFIX}")) or (run / REPORT_NAME).exists()]
    if not runs:
        return [place]
    latest = max(runs, key=lambda run: (run.name.rpartition("-")[0], run.stat().st_mtime))
    jobs = _jobs_of(latest)
    return [run for run in runs if run == latest or (jobs and jobs & _jobs_of(run))]


def _jobs_of(run: Path) -> set[str]:
    return {mark.name for mark in run.glob(f"{evidence.JOB_MARK}*{evidence.MARK_SUFFIX}")}


def load_report(place: Path) -> Json:
    """From an output folder, a run's folder, or the file itself."""
    path = place / REPORT_NAME if place.is_dir() else place
    report = load_json(path, "report", REPORT_FORMAT)
    if "status" not in report and "kind" not in report:
        raise UsageError(f"{path} is not a whynan report.")
    return report


def load_json(path: Path, kind: str, newest_format: int) -> Json:
    try:
        if path.stat().st_size > _MOST_FILE_BYTES:
            raise UsageError(f"{path} is larger than {_MOST_FILE_BYTES >> 20} MB, so it is not a whynan {kind}.")
        # An older whynan masked nothing.
        content = evidence.masked(json.loads(path.read_bytes()))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise UsageError(f"{path} is not valid JSON.") from None
    if not isinstance(content, dict) or type(content.get("format")) is not int:
        raise UsageError(f"{path} is not a whynan {kind}.")
    if content["format"] > newest_format:
        raise UsageError(f"{path} has format {content['format']}, from a newer whynan. Upgrade to open it.")
    return content
