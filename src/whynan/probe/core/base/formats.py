"""The shape of what the probe stores. docs/reports.md gives the meaning of each field."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Dict, TypedDict

Json = Dict[str, Any]


class Place(TypedDict):
    file: str | None
    line: int | None
    source: str | None
    context: Any


class Finding(Place):
    cause: str
    confidence: str
    summary: str
    rule: str | None
    step: int
    updates: int
    progress: Json | None
    symptom: str
    phase: str
    op: str | None
    kernel: str | None
    module: str | None
    device: str | None
    device_uuid: str | None
    host: str | None
    rank: int | None
    replica: int | None
    tensor: str | None
    spoiled_at_step: int | None
    library: Place | None
    surfaced: Place | None
    operands: list[str]
    path: list[Json]
    condition: Json | None
    magnitudes: list[Json]
    bad_values: Json | None
    remarks: list[str]
    capsule: Json | None
    recurrence: Json | None
    samples: list[int] | None
    records: list[Json] | None
    scan: Json | None
    comparison: Json | None
    sample_file: str | None
    onset: Json | None
    layers: Json | None
    # The run blew up through finite values.
    unstable: bool
    batch_size: int | None
    weights_hit: bool
    approximate_replay: bool
    growth: str | None
    experiments: list[Json]
    fixes: list[Json]


class Ending(TypedDict, total=False):
    """Evidence from the first release has none of these."""

    stopped: str | None
    dead: bool
    weights_finite: bool
    rescue: Json | None
    kept_checkpoints: dict[str, str]


class Evidence(Ending):
    """What one training process has seen so far."""

    format: int
    host: str
    pid: int
    rank: Any
    hearsay: bool
    environment: Json
    finished: bool
    steps: int
    updates: int
    skipped_steps: int
    bad_steps: list[int]
    bad_step_count: int
    found_at: float | None
    activity: str | None
    finding: Finding | None
    heal: Any
    failure: Json | None
    notes: list[str]
    random_marks: list[str]
    history: Json


def fields_of(content: Mapping[str, Any], names: Iterable[str]) -> Json:
    return {name: content[name] for name in names}
