"""The shape of report.json. docs/reference/report.md gives the meaning of each field."""

from collections.abc import Mapping
from typing import Any, TypedDict

from whynan.probe.core.base.formats import Finding

Json = dict[str, Any]
# A report, a comparison, a log's diagnosis or a burn test's result.
Saved = Mapping[str, Any]
# A part of a report that is a JSON object, or null where the run has none.
Part = Any
REPORT_FORMAT = 1


class Report(TypedDict):
    format: int
    whynan: str
    status: str
    steps_watched: int
    updates: int
    skipped_steps: int
    bad_steps: list[int]
    bad_step_count: int
    finding: Finding | None
    heal: Part
    remedies: list[Json]
    apply: str | None
    stopped: bool
    stopped_because: str | None
    dead: bool
    weights_finite: bool
    rescue: Part
    suspects: Part
    kept_checkpoints: dict[str, str]
    activity: str | None
    unwatched_because: str | None
    complete: bool
    world_size: int | None
    ranks: list[Json]
    hearsay: bool
    probe_failure: Part
    notes: list[str]
    command: list[str]
    exit_status: int | None
    environment: Part
    random_marks: list[str] | None
    log: Part
    problems: list[Json]
    history: Part


def finding_of(report: Report) -> Finding:
    assert report["finding"] is not None
    return report["finding"]
