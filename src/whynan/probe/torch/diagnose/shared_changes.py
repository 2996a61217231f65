"""A `Change` as JSON, for the ranks that replay along with the lead. Each has the same op in its own trace."""

from __future__ import annotations

from dataclasses import asdict, fields
from typing import Any

from ...core.base.locations import Site
from ...core.replay import changes
from ...core.trace.graph import Op

_SHARED = {
    kind.__name__: kind
    for kind in (
        changes.AsItWas,
        changes.Upcast,
        changes.SwapDtype,
        changes.GuardOp,
        changes.StableForm,
        changes.FiniteMasks,
        changes.FillInputs,
        changes.ResetState,
        changes.WithoutSamples,
    )
}


def to_json(change: changes.Change) -> dict[str, Any] | None:
    if type(change).__name__ not in _SHARED:
        return None
    content = {field.name: getattr(change, field.name) for field in fields(change)}
    if "op" in content:
        content["op"] = [content["op"].index, content["op"].name]
    if content.get("site"):
        content["site"] = asdict(content["site"])
    return {"kind": type(change).__name__, **content}


def from_json(content: dict[str, Any], ops: list[Op]) -> changes.Change:
    given = {name: value for name, value in content.items() if name != "kind"}
    if "op" in given:
        index, name = given["op"]
        given["op"] = min((op for op in ops if op.name == name), key=lambda op: abs(op.index - index), default=None)
    if site := given.get("site"):
        given["site"] = Site(**{**site, "span": site["span"] and tuple(site["span"])})
    if content.get("kind") not in _SHARED or given.get("op", True) is None:
        return changes.AsItWas()
    change: changes.Change = _SHARED[content["kind"]](**given)
    return change
