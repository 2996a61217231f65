"""A finding as it stands in report.json."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, Callable, cast

from ..base import source
from ..base.evidence import masked, number
from ..base.formats import Finding, Json, fields_of
from ..base.locations import Site
from ..detect.symptom import UNSTABLE
from ..trace import plot_data
from ..trace.graph import Op, Role
from ..trace.origin import Origin
from .facts import CPU, MACHINE_CAUSES, REPLAY, Facts
from .faulty_rank import OWN, REDUCTION, listed
from .rules.onset import trigger_of
from .rules.table import decide, is_of_onset

_LONGEST_PATH = 40
_PLACE_FIELDS = ("op", "kernel", "module", "file", "line", "source", "context", "library", "operands")
Amendment = Callable[[Finding], None]


def to_json(facts: Facts) -> Finding:
    symptom, origin = facts.symptom, facts.origin
    verdict = decide(facts)
    faulty = facts.faulty_op(verdict.cause)
    finding = {
        **asdict(verdict),
        "step": symptom.step,
        "updates": symptom.updates,
        "progress": facts.progress,
        "symptom": symptom.what,
        "phase": symptom.phase,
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
        **_place(facts.compiled_site or symptom.site),
        **(_origin_fields(origin) if origin else {}),
        **(_op_fields(faulty, by_own_name=verdict.cause in MACHINE_CAUSES) if faulty else {}),
        "condition": _condition(facts.worst_conditioned),
        "magnitudes": facts.magnitudes,
        "bad_values": plot_data.bad_values(origin),
        "remarks": _remarks(facts, verdict.cause),
        "capsule": None,
        "recurrence": None,
        **_whose(facts, faulty or (origin.op if origin else None), verdict.cause),
        "samples": facts.samples,
        "records": [record.to_json() for record in facts.records] or None,
        "scan": facts.scan and facts.scan.to_json(),
        "comparison": facts.comparison,
        "sample_file": None,
        "onset": _onset(facts),
        "layers": facts.layers,
        "unstable": symptom.kind == UNSTABLE,
        "batch_size": facts.batch.size or None,
        "weights_hit": symptom.weights_hit or _is_bad_weight(origin),
        "approximate_replay": symptom.approximate,
        "growth": facts.growth.describe() or None,
        "experiments": [asdict(experiment) for experiment in facts.experiments],
        "fixes": [asdict(fix) for fix in facts.fixes],
    }
    site = (facts.onset and facts.onset.site) or symptom.update_site
    if symptom.phase == "evaluation":
        finding.update(phase=symptom.phase, summary=f"It shows in evaluation alone. {verdict.summary}")
    if facts.onset is not None and symptom.kind == UNSTABLE:
        finding.update(step=facts.onset.step, updates=facts.onset.updates, progress=None)
    if site and (is_of_onset(verdict) or (finding["cause"] == "divergence" and facts.growth.weights_grew)):
        # Where the overflow happened to surface is an accident. The update is what has to change.
        finding["surfaced"] = {field: finding[field] for field in _place(None)}
        finding.update(_place(site))
    return cast(Finding, finding)


def _onset(facts: Facts) -> dict[str, Any] | None:
    found = facts.onset
    if found is None:
        return None
    return {
        "step": found.step,
        "updates": found.updates,
        "trigger": trigger_of(facts, found),
        "module": found.module,
    }


def _is_bad_weight(origin: Origin | None) -> bool:
    return bool(origin and origin.given and origin.given.role is Role.WEIGHT and origin.value.bad)


def _whose(facts: Facts, op: Op | None, cause: str) -> dict[str, Any]:
    faulty_rank = facts.faulty_rank
    replica = op.replica if op is not None and cause != "distributed" else None
    fields: dict[str, Any] = {
        "rank": replica,
        "replica": replica,
        "stage": facts.stage and facts.stage[0],
        "host": None,
        "device_uuid": None,
    }
    if faulty_rank is not None:
        fields["rank"] = faulty_rank.lead_rank if faulty_rank.kind == OWN else next(iter(faulty_rank.faulty), None)
        if faulty_rank.kind == REDUCTION:
            fields["op"] = facts.reduction
    return fields


def _origin_fields(origin: Origin) -> dict[str, Any]:
    op, given = origin.op, origin.given
    path = origin.path[:_LONGEST_PATH]
    fields: dict[str, Any] = {
        "path": [
            {"op": on.subject.name, "phase": on.phase, "module": on.module, "line": on.site and on.site.line}
            for on in path
        ]
    }
    if given is None:
        return fields
    if op is not None:
        fields.update(device=op.device, module=op.module, **(_place(op.site or op.inner_site) if op.inner_site else {}))
    fields.update(op=given.written_by, tensor=given.name or None, **(_place(given.site) if given.site else {}))
    fields["operands"] = [f"{given.name or given.role.value} {origin.value.describe()}"]
    if given.role is Role.BATCH:
        fields.update(phase="input", module=None)
    elif given.bad_from_start:
        fields["phase"] = "init"
    return fields


def _op_fields(op: Op, by_own_name: bool) -> dict[str, Any]:
    """A user knows a backward op by the forward op that they wrote. A kernel's maker knows it by its own name."""
    named = op if by_own_name else op.subject
    fields = {"phase": op.phase, "op": named.name, "kernel": op.kernel, "module": op.module, "device": op.device}
    operands = [operand.describe() for operand in named.inputs]
    if op.broken_element:
        *numbers, result = (f"{value:.9g}" for value in op.broken_element)
        operands.insert(0, f"{op.name}({', '.join(numbers)}) = {result}")
    library = _place(op.inner_site) if op.site and op.inner_site != op.site else None
    place = _place(op.site or op.inner_site) if op.inner_site else {}
    return {**fields, **place, "operands": operands, "library": library, "tensor": None}


def _condition(op: Op | None) -> dict[str, Any] | None:
    if op is None or op.condition is None:
        return None
    site = op.site or op.inner_site
    return {"op": op.name, "number": number(op.condition), "dtype": op.inputs[0].dtype, "site": site and str(site)}


def _remarks(facts: Facts, cause: str) -> list[str]:
    remarks = _remarks_on_ranks(facts)
    aside = facts.side_fault or (facts.op_check if facts.has_faulty_op and cause not in MACHINE_CAUSES else None)
    if aside is not None and aside.op is not facts.faulty_op(cause):
        remarks.append(
            f"Apart from this, {aside.op.name} was broken on {facts.device} in {aside.broken} of {aside.runs} runs."
        )
    if facts.records and facts.scan and not facts.scan.records:
        remarks.append("Loaded again, those records were sound: the fault came of one draw of an augmentation.")
    if facts.symptom.can_recover:
        remarks.append("The gradients were finite, so the loss can be normal again on the next step.")
    return remarks


def _remarks_on_ranks(facts: Facts) -> list[str]:
    faulty_rank, remarks = facts.faulty_rank, []
    if faulty_rank is not None and len(faulty_rank.faulty) > 1:
        whose = "every rank" if len(faulty_rank.faulty) == faulty_rank.size else listed(faulty_rank.faulty)
        remarks.append(
            f"The step was bad on {whose}, before any exchange. This is the view of rank {faulty_rank.lead_rank}."
        )
    if faulty_rank is not None and faulty_rank.unheard and faulty_rank.faulty:
        remarks.append(f"Nothing was heard from {listed(faulty_rank.unheard)}.")
    if facts.stage is not None:
        remarks.append("It began in stage {} of the pipeline, on microbatch {}.".format(*facts.stage))
    if facts.thin_shard is not None:
        replica, samples = facts.thin_shard
        remarks.append(f"Replica {replica} got {'one sample' if samples else 'no samples'} of this batch.")
    return remarks


def _place(site: Site | None) -> dict[str, Any]:
    if site is None:
        return dict.fromkeys(("file", "line", "source", "context"))
    return {"file": site.file, "line": site.line, "source": source.text_of(site), "context": source.context_of(site)}


def in_one_line(finding: Finding) -> str:
    place = f", at {finding['file']}:{finding['line']}" * bool(finding["file"])
    fix = next((f" Fix: {each['summary']} {each['code'] or ''}" for each in finding["fixes"] if each["verified"]), "")
    return masked(
        f"cause: {finding['cause']} ({finding['confidence']}), step {finding['step']}{place}. {finding['summary']}{fix}"
    )


def traced_to(corrupter_of: Callable[[str], Facts | None]) -> Amendment:
    """If the finding blames a tensor that an earlier step is known to have corrupted, point it at that step."""

    def amend(finding: Finding) -> None:
        earlier = corrupter_of(finding["tensor"]) if finding["tensor"] else None
        if earlier is None or earlier.origin is None:
            return
        root = to_json(earlier)
        finding["summary"] += f" It was spoiled at step {root['step']}: {root['summary']}"
        cast(Json, finding).update(fields_of(root, _PLACE_FIELDS), spoiled_at_step=root["step"])
        finding["fixes"] = root["fixes"] + finding["fixes"]

    return amend


def capsule_manifest(facts: Facts) -> dict[str, Any]:
    """What a capsule says of its finding. It goes to strangers, so it has no path or source."""
    found, op_check = masked(to_json(facts)), facts.op_check
    return {
        "finding": fields_of(found, ("cause", "confidence", "summary", "step", "phase", "op")),
        "recorded": {
            "cause": found["cause"],
            "device": facts.device or "cpu",
            "compiled": facts.miscompiled,
            "op": op_check and {"runs": op_check.runs, "broken": op_check.broken, "cpu_sound": op_check.cpu_sound},
            "step": {"device": facts.outcome(REPLAY), "cpu": facts.outcome(CPU)},
        },
    }
