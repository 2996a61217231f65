"""A bad record beside a normal one, field by field, with enough of their values to draw them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..base.evidence import number
from . import fields

_MOST_FIELDS, _MOST_VALUES = 12, 1 << 22
_LONGEST_ROW, _LONGEST_SIGNAL, _LONGEST_SIDE = 32, 256, 64
_SHORTEST_SIDE, _MOST_CHANNELS = 8, 4
_FAR_OUT = 100


def compare(bad: Any, normal: Any, wrong: Sequence[str]) -> list[dict[str, Any]]:
    """`wrong` names the fields that an experiment has shown to be at fault."""
    others, rows = fields.fields_of(normal), []
    by_urgency = sorted(fields.fields_of(bad).items(), key=lambda pair: fields.label_of(pair[0]) not in wrong)
    for path, field in by_urgency[:_MOST_FIELDS]:
        label, values, usual = fields.label_of(path), _numbers(field), _numbers(others.get(path))
        if not values:
            continue
        how, marks = _fault_of(values, usual) if label in wrong else (None, [])
        row: dict[str, Any] = {
            "name": label,
            "wrong": how,
            "bad": _describe(field, values),
            "normal": None,
            "drawings": None,
        }
        if usual:
            row["normal"] = _describe(others[path], usual)
        if how:
            row["drawings"] = [_drawing(field, values, marks), *([_drawing(others[path], usual, [])] if usual else [])]
        rows.append(row)
    return rows


def _shape_of(field: Any) -> tuple[int, ...]:
    return tuple(field.shape) if fields.is_array(field) else (len(field),) if isinstance(field, (list, tuple)) else ()


def _numbers(field: Any) -> list[float]:
    return (math.prod(_shape_of(field)) <= _MOST_VALUES and fields.numbers_of(field)) or []


def _fault_of(values: list[float], usual: list[float]) -> tuple[str, list[int]]:
    """In words, and the places that show it."""
    usual = list(filter(math.isfinite, usual))
    limit = _FAR_OUT * max(map(abs, usual), default=math.inf)
    tests = {
        "NaN": math.isnan,
        "infinite": math.isinf,
        "far larger than usual": lambda value: abs(value) > limit > 0,
        "negative": lambda value: value < 0 <= min(usual, default=-1),
        "0": lambda value: value == 0 and all(usual),
    }
    for what, test in tests.items():
        if marks := [at for at, value in enumerate(values) if test(value)]:
            share = f"{len(marks):,} of its {len(values):,} values {'is' if len(marks) == 1 else 'are'}"
            return f"{'it is' if len(values) == 1 else share} {what}", marks
    if len(values) > 1 and len(set(values)) == 1 < len(set(usual)):
        return "its values are all the same", list(range(len(values)))
    return "the step is fine with the normal record's in its place", []


def _describe(field: Any, values: list[float]) -> str:
    kind = str(field.dtype).rpartition(".")[2] if fields.is_array(field) else type(values[0]).__name__
    finite = list(filter(math.isfinite, values))
    if len(values) <= 4 or not finite:
        content = ", ".join(f"{value:.6g}" for value in values[:4])
    else:
        content = f"{min(finite):.4g} to {max(finite):.4g}"
    return f"{kind}{list(_shape_of(field)) or ''}: {content}"


def _drawing(field: Any, values: list[float], marks: list[int]) -> dict[str, Any]:
    """An image, a signal or a row. Each of its cells shows one value, and is marked if any that it covers is."""
    shape = [size for size in _shape_of(field) if size > 1]
    channels = shape.pop() if len(shape) > 2 and shape[-1] <= _MOST_CHANNELS else 1
    if len(shape) > 1 and min(shape[-2:]) >= _SHORTEST_SIDE:
        kind, (height, width), longest = "image", shape[-2:], _LONGEST_SIDE
    else:
        kind = "signal" if len(values) > _LONGEST_ROW else "row"
        height, width, channels, longest = 1, len(values), 1, _LONGEST_SIGNAL
    tall, wide = -(-height // longest), -(-width // longest)
    rows, columns = range(0, height, tall), range(0, width, wide)
    cells = [values[(row * width + column) * channels] for row in rows for column in columns]
    pixels = {divmod(at // channels % (height * width), width) for at in marks}
    return {
        "kind": kind,
        "width": len(columns),
        "stride": wide,
        "values": [number(float(f"{value:.4g}")) for value in cells],
        "marks": sorted({row // tall * len(columns) + column // wide for row, column in pixels}),
    }
