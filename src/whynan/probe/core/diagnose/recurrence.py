"""What several bad steps of one run have in common."""

from __future__ import annotations

import os
from typing import Any

FIELDS = ("step", "cause", "phase", "op", "module", "file", "line", "samples")


def describe(examined: list[dict[str, Any]], bad_steps: list[int]) -> str:
    """`examined` holds `FIELDS` for each bad step that was diagnosed."""
    located = [each for each in examined if each["op"] or each["cause"] != "unknown"]
    shared = {field: _common(located, field) for field in FIELDS[1:]}
    parts = [f"the {field} {shared[field]}" for field in ("cause", "op", "module", "phase") if shared[field]]
    if shared["file"] and shared["line"]:
        parts.append(f"the line {os.path.basename(shared['file'])}:{shared['line']}")
    if shared["samples"]:
        parts.append(f"the places {shared['samples']} in the batch")
    steps = ", ".join(str(each["step"]) for each in located)
    if len(located) < 2:
        sentence = f"Only {len(located)} of the {len(examined)} bad steps examined could be explained."
    elif parts:
        sentence = f"Steps {steps} share {', '.join(parts)}."
    else:
        sentence = f"Steps {steps} share no cause, op or line."
    if len(located) > 1 and not shared["op"] and any(each["op"] for each in located):
        sentence += f" Their ops differ: {', '.join(dict.fromkeys(str(each['op']) for each in located))}."
    gaps = {later - earlier for earlier, later in zip(bad_steps, bad_steps[1:])}
    if len(bad_steps) > 2 and len(gaps) == 1 and gaps != {1}:
        sentence += f" The bad steps come every {gaps.pop()} steps."
    return sentence


def _common(examined: list[dict[str, Any]], field: str) -> Any:
    values = [each[field] for each in examined]
    return values[0] if values and all(value == values[0] for value in values) else None
