"""A remedy as data: what ranks send each other, and what the remedies file holds. It is looked up, never executed."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from ..base import source
from ..base.locations import Site
from ..data.sources import Record
from ..replay.changes import AsItWas, Change, OnCpu, OtherKernel, Uncompiled, Upcast
from ..replay.results import Advice
from ..trace.graph import Op

FORMAT = 1
FILE_NAME = "remedies.json"
KERNEL, CPU, UNCOMPILED, WIDEN, RETRY, SKIP = "kernel", "cpu", "uncompiled", "widen", "retry", "skip"
LEAVE_OUT, WITHOUT_SAMPLES, LIMIT_RATE, ROLLBACK = "leave_out", "without_samples", "limit_rate", "rollback"
# These stay in force for the rest of the run.
LASTING = (KERNEL, CPU, UNCOMPILED, WIDEN, LEAVE_OUT, LIMIT_RATE)
_APPLIED_BY = {"torch": (KERNEL, CPU, WIDEN), "tensorflow": (KERNEL, CPU, UNCOMPILED)}
_TYPES = {"size": int, "index": int, "records": list, "rate": float, "group": int, "step": int}
_NEEDS = {
    KERNEL: ("name", "op"),
    CPU: ("kernel", "device"),
    WIDEN: ("dtype",),
    LIMIT_RATE: ("name",),
    LEAVE_OUT: ("dataset", "records"),
}


@dataclass(frozen=True)
class Remedy:
    action: str
    framework: str
    summary: str = ""
    # The equivalent permanent edit, for people to read.
    edit: str | None = None
    # A kernel switch, an optimisation, the compiled functions, or the class of an optimizer.
    name: str | None = None
    op: str | None = None
    kernel: str | None = None
    device: str | None = None
    dtype: str | None = None
    # Of the op's inputs, such as "32x1x8x8, 16x1x3x3, 16". None for any.
    shapes: str | None = None
    modules: str | None = None
    # A line is known by its text, so that the remedy survives edits around it. With none, the whole function is meant.
    file: str | None = None
    function: str | None = None
    source: str | None = None
    # The class of a data set, its length, and the records to leave out of it.
    dataset: str | None = None
    size: int | None = None
    records: tuple[Record, ...] | None = None
    # The highest learning rate of an optimizer, or of its groups from this one on. With none, only 0 is a limit.
    rate: float | None = None
    group: int | None = None
    # The step of the snapshot to go back to.
    step: int | None = None

    def to_json(self) -> dict[str, Any]:
        content = {**vars(self), "records": self.records and [record.to_json() for record in self.records]}
        return {name: value for name, value in content.items() if value is not None}

    @classmethod
    def from_json(cls, content: Any) -> Remedy:
        """Raises ValueError with a message for the user."""
        if not isinstance(content, dict) or not _has_types(content):
            raise ValueError("each remedy must be an object of strings")
        unknown = content.keys() - {field.name for field in fields(cls)}
        if unknown:
            raise ValueError(f"a remedy has the unknown field {min(unknown)!r}")
        if content.get("action") not in (*LASTING, RETRY, SKIP, WITHOUT_SAMPLES, ROLLBACK):
            raise ValueError(f"a remedy's action must be one of {', '.join(LASTING)}")
        missing = [name for name in ("framework", *_NEEDS.get(content["action"], ())) if not content.get(name)]
        if missing:
            raise ValueError(f"a remedy of the action {content['action']} lacks {missing[0]!r}")
        if content["action"] == WIDEN and content["dtype"] not in ("float32", "float64"):
            raise ValueError("a remedy can widen only to float32 or float64")
        if not 0 < (content.get("rate") or 1.0) < math.inf:
            raise ValueError("a rate must be above 0")
        records = content.get("records")
        return cls(**{**content, "records": records and tuple(map(_record_from, records))})

    def covers(self, site: Site | None) -> bool:
        if site is None or site.function != self.function or _file_name(site) != self.file:
            return False
        return self.source is None or source.is_quoted_by(site, self.source)


def _has_types(content: dict[str, Any]) -> bool:
    return all(value is None or type(value) is _TYPES.get(name, str) for name, value in content.items())


def _record_from(content: Any) -> Record:
    if not isinstance(content, dict) or not _has_types(content) or not content.keys() <= set(Record._fields):
        raise ValueError('each record must be an object with a whole number as "index", or a string as "name"')
    record = Record(**{"index": None, **content})
    if (record.index is None and not record.name) or (record.index or 0) < 0:
        raise ValueError("a record has neither an index from 0 nor a name")
    return record


def shapes_of(shapes: Any) -> str:
    return ", ".join("x".join(map(str, shape)) for shape in shapes)


def remedy_for(change: Change, advice: Advice, framework: str) -> Remedy | None:
    """None for a change that would alter the model's mathematics, or that no running script can take."""
    remedy = Remedy(RETRY, framework, advice.summary, advice.code)
    if isinstance(change, AsItWas):
        return replace(remedy, summary="Retry the step.")
    if isinstance(change, Uncompiled):
        return replace(remedy, action=UNCOMPILED, name=change.only)
    if isinstance(change, OtherKernel):
        return replace(_of_op(remedy, change.op), action=KERNEL, name=change.name)
    if isinstance(change, OnCpu) and change.op is not None:
        remedy = replace(_of_op(remedy, change.op), action=CPU)
        shapes = shapes_of(value.shape for value in change.op.inputs)
        return remedy if change.every_shape else replace(remedy, shapes=shapes, modules=change.op.module)
    if isinstance(change, Upcast):
        remedy, site = replace(remedy, action=WIDEN, dtype=change.dtype, modules=change.modules), change.site
        if site is None:
            return remedy
        text = None if change.whole_function else source.text_of(site)
        return replace(remedy, file=_file_name(site), function=site.function, source=text)
    return None


def lasting_remedy(change: Change, advice: Advice, framework: str) -> dict[str, Any] | None:
    """One that `--remedies` can apply from the first step."""
    remedy = remedy_for(change, advice, framework)
    if remedy is None or remedy.action not in _APPLIED_BY.get(framework, ()):
        return None
    return remedy.to_json() if remedy.action in (KERNEL, CPU) or remedy.name or remedy.file or remedy.modules else None


def _of_op(remedy: Remedy, op: Op) -> Remedy:
    dtype = next((value.dtype for value in op.inputs if "float" in value.dtype), None)
    return replace(remedy, op=op.name, kernel=op.kernel, device=op.device, dtype=dtype)


def _file_name(site: Site) -> str:
    return site.file.replace("\\", "/").rpartition("/")[2]
