"""Apply the rules to a stack."""

import re
from collections.abc import Iterator

from whynan.base.schema import Json
from whynan.stack.facts import about_gpu, environments
from whynan.stack.model import Stack, Trust
from whynan.stack.rulebook import Facts, Rule, holds, rules, search

SEVERITIES = ("error", "warning", "hint")
_XID = re.compile(r"\bXid \((?:PCI:)?([\da-f:.]{5,20})(?: GPU-[\w:]{1,10}(?: GPU-[\w:]{1,10})?)?\): (\d{1,3})\b", re.I)
# Xid 154 tells what the card needs in order to recover.
_NEW_ACTION = re.compile(r"[^\n]{0,120}?recovery action changed from [^\n]{1,60}? to 0x(\d)", re.I)
_MOST_XIDS = 64


def problems_of(stack: Stack) -> list[Json]:
    """Worst first."""
    found = [
        {problem["summary"]: problem for problem in _in_environment(stack, *environment)}
        for environment in environments(stack)
    ]
    merged: dict[str, Json] = {}
    for summary, problem in (item for problems in found for item in problems.items()):
        everywhere = all(any(other["rule"] == problem["rule"] for other in each.values()) for each in found)
        if not everywhere and problem["severity"] != "hint":
            doubt = " The text gives several versions, and these may not be in use together."
            problem = problem | {"severity": "hint", "summary": summary + doubt}
        merged.setdefault(summary, problem)
    return sorted(merged.values(), key=lambda problem: SEVERITIES.index(problem["severity"]))


def xids_in(text: str) -> list[Facts]:
    """Of the records with one card and number, the last counts."""
    records: dict[tuple[str, str], Facts] = {}
    for found in _XID.finditer(text):
        action = _NEW_ACTION.match(text, found.end())
        records[found[1], found[2]] = {"bus": found[1], "xid": found[2]} | ({"action": action[1]} if action else {})
    return list(records.values())[-_MOST_XIDS:]


def _in_environment(stack: Stack, software: Facts, assumed: set[str]) -> Iterator[Json]:
    xids = xids_in(stack.text)
    for record in xids:
        yield from _apply(record, set())
    if xids:
        software = software | {"xid_logged": "yes"}
    if not stack.gpus:
        yield from _apply(software, assumed)
    for gpu in stack.gpus:
        card = about_gpu(gpu, software)
        yield from _apply(software | card, assumed | (card.keys() if gpu.trust is Trust.MENTIONED else set()))


def _apply(facts: Facts, assumed: set[str]) -> Iterator[Json]:
    settled = set()
    for rule in rules().values():
        if rule.topic in settled:
            continue
        met = next((conditions for conditions in rule.when if holds(conditions, facts)), None)
        if met is None or any(holds(conditions, facts) for conditions in rule.unless):
            continue
        settled.add(rule.topic)
        message = search(str(met["text"]), facts["text"]) if "text" in met else None
        used = {*met, *re.findall(r"\{(\w+)\}", rule.summary)}
        yield _problem(rule, facts | (message.groupdict() if message else {}), bool(used & assumed))


def _problem(rule: Rule, facts: Facts, rests_on_assumption: bool) -> Json:
    severity, summary = rule.severity, rule.summary.format_map(facts)
    if rests_on_assumption and severity == "error":
        severity, summary = "warning", f"{summary} The text does not show that the training uses these."
    fix = rule.fix.format_map(facts)
    return {"severity": severity, "summary": summary, "fix": fix, "source": rule.source, "rule": rule.name}
