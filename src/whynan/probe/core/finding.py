"""A finding as it stands in report.json."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, Callable, Dict

from . import source
from .facts import Facts
from .origin import Origin
from .sites import Site
from .trace import Role
from .verdict import decide

_LONGEST_PATH = 40
_PLACE_FIELDS = ("op", "kernel", "module", "file", "line", "source", "context", "library", "operands")
Amendment = Callable[[Dict[str, Any]], None]


def to_json(facts: Facts) -> dict[str, Any]:
    sighting, origin = facts.sighting, facts.origin
    finding = {
        **asdict(decide(facts)),
        "step": sighting.step,
        "updates": sighting.updates,
        "symptom": sighting.what,
        "phase": sighting.phase,
        "op": None,
        "kernel": None,
        "module": None,
        "device": None,
        "tensor": None,
        "spoiled_at_step": None,
        "library": None,
        "surfaced": None,
        "operands": [],
        "path": [],
        **_place(sighting.site),
        **(_origin_fields(origin) if origin else {}),
        "rank": None,
        "samples": facts.samples,
        "batch_size": facts.batch.size or None,
        "weights_hit": sighting.weights_hit or bool(origin and origin.given and origin.given.role is Role.WEIGHT),
        "approximate_replay": sighting.approximate,
        "growth": facts.growth.describe() or None,
        "experiments": [asdict(experiment) for experiment in facts.experiments],
        "fixes": [asdict(fix) for fix in facts.fixes],
    }
    if finding["cause"] == "divergence" and sighting.update_site is not None:
        # Where the overflow happened to surface is an accident. The update is what has to change.
        finding["surfaced"] = {field: finding[field] for field in _place(None)}
        finding.update(_place(sighting.update_site))
    return finding


def _origin_fields(origin: Origin) -> dict[str, Any]:
    op, given = origin.op, origin.given
    fields: dict[str, Any] = {
        "path": [
            {"op": step.subject.name, "phase": step.phase, "module": step.module, "line": step.site and step.site.line}
            for step in origin.path[:_LONGEST_PATH]
        ]
    }
    if op is not None:
        fields.update(device=op.device, module=op.module, **(_place(op.site or op.inner_site) if op.inner_site else {}))
    if given is not None:
        fields.update(op=given.written_by, tensor=given.name or None, **(_place(given.site) if given.site else {}))
        fields["operands"] = [f"{given.name or given.role.value} {origin.value.describe()}"]
        if given.role is Role.BATCH:
            fields.update(phase="input", module=None)
        elif given.bad_from_start:
            fields["phase"] = "init"
    elif op is not None:
        fields.update(phase=op.phase, op=op.subject.name, kernel=op.kernel)
        fields["operands"] = [operand.describe() for operand in op.subject.inputs]
        if op.broken_element:
            *operands, result = (f"{number:.9g}" for number in op.broken_element)
            fields["operands"].insert(0, f"{op.name}({', '.join(operands)}) = {result}")
        if op.site and op.inner_site != op.site:
            fields["library"] = _place(op.inner_site)
    return fields


def _place(site: Site | None) -> dict[str, Any]:
    if site is None:
        return dict.fromkeys(("file", "line", "source", "context"))
    return {"file": site.file, "line": site.line, "source": source.text_of(site), "context": source.context_of(site)}


def traced_to(spoiled: dict[str, Facts]) -> Amendment:
    """If the finding blames one of these tensors, point it at the earlier step that spoiled it."""

    def amend(finding: dict[str, Any]) -> None:
        earlier = spoiled.get(finding["tensor"])
        if earlier is None or earlier.origin is None:
            return
        root = to_json(earlier)
        finding["summary"] += f" It was spoiled at step {root['step']}: {root['summary']}"
        finding.update({field: root[field] for field in _PLACE_FIELDS}, spoiled_at_step=root["step"])
        finding["fixes"] = root["fixes"] + finding["fixes"]

    return amend
