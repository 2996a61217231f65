"""Label files. A line is `class x_centre y_centre width height`, relative to the image, or a polygon or a pose."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from whynan.dataset.files import is_utf16
from whynan.dataset.problems import Problems, shortened

# pjreddie's Darknet drops smaller boxes. Labelling tools also round an edge out by about as much.
_SMALLEST_SIDE = 0.001
# How far beyond 0 and 1 Ultralytics lets a value lie.
_TOLERANCE = 0.01
_LINE_FIX = "Write `class x_centre y_centre width height`, with spaces between and a point for decimals."
_RANGE_FIX = "Divide pixels by the image's size, and clip to the image."

Fault = tuple[str, str, str, str]  # severity, rule, summary, fix


@dataclass(frozen=True)
class Expected:
    classes: int | None
    trainer: Literal["darknet", "ultralytics"] | None = None
    keypoints: tuple[int, int] | None = None  # how many, and the values of each


def check_labels(file: Path, expected: Expected, problems: Problems) -> Counter[str]:
    """Returns how many labels of each shape the file has."""
    problems.checked["label_files"] += 1
    shapes: Counter[str] = Counter()
    earlier = set()
    for number, line in problems.lines_of(file):
        problems.checked["boxes"] += 1
        values = numbers_in(line) or []
        shape = _shape_of(values, expected)
        shapes[shape] += 1
        if len(values) < 5:
            faults = [("error", "syntax", f"This is no label: {shortened(line)}", _LINE_FIX)]
        elif not (faults := list(_faults_of(values, shape, expected))) and tuple(values) in earlier:
            faults = [("warning", "duplicate", "This label repeats an earlier line.", "Remove the duplicate.")]
        earlier.add(tuple(values))
        for severity, rule, summary, fix in faults:
            problems.add(severity, rule, file, number, summary, fix)
    if expected.trainer == "ultralytics":
        if shapes["box"] and shapes["polygon"]:
            summary = "The file mixes boxes and polygons. Ultralytics drops its image as corrupt."
            problems.add("error", "mixed", file, None, summary, "Write each box as the polygon of its four corners.")
        if is_utf16(file):
            summary = "The file is in UTF-16. Ultralytics drops its image as corrupt."
            problems.add("error", "encoding", file, None, summary, "Save it as UTF-8.")
    return shapes


def numbers_in(line: str) -> list[float] | None:
    try:
        return [float(word) for word in line.split()]
    except ValueError:
        return None


def looks_like_labels(file: Path) -> bool:
    first = next((line for _, line in Problems().lines_of(file)), "")
    return len(numbers_in(first) or ()) >= 4 or (first[:1].isdigit() and "labels" in file.parts)


def _shape_of(values: list[float], expected: Expected) -> str:
    if expected.keypoints:
        return "pose" if len(values) == 5 + math.prod(expected.keypoints) else "wrong"
    if len(values) < 7:
        return "box" if len(values) == 5 else "wrong"
    if expected.trainer != "ultralytics":
        return "unknown"
    return "polygon" if len(values) % 2 else "wrong"


def _faults_of(values: list[float], shape: str, expected: Expected) -> Iterator[Fault]:
    if not all(map(math.isfinite, values)):
        yield "error", "not_finite", "A value is NaN or Inf.", "Look for a division by 0 in the converter."
        return
    class_id, classes = values[0], expected.classes
    if not class_id.is_integer() or not 0 <= class_id < (math.inf if classes is None else classes):
        allowed = "from 0" if classes is None else f"from 0 to {classes - 1}"
        summary = f"The class id {class_id:g} is not a whole number {allowed}."
        yield "error", "class_id", summary, "Count classes from 0, or raise the number of classes."
    if shape == "wrong":
        yield _wrong_length(len(values), expected)
    elif shape == "unknown":
        summary = f"There are {len(values)} values, where a box has 5. The others were not checked."
        yield (
            "hint",
            "not_a_box",
            summary,
            "That is right for polygons and keypoints only. Give the YAML to check them.",
        )
    elif fault := _box_fault(_box_around(values[1:]) if shape == "polygon" else values[1:5], expected):
        yield fault
    if expected.keypoints and shape == "pose":
        step = expected.keypoints[1]
        highest, lowest = max(values[5::step] + values[6::step]), min(values[5:])
        if highest > 1 + _TOLERANCE or lowest < -_TOLERANCE:
            summary = f"A keypoint is outside the normalised range, 0 to 1: {lowest if lowest < 0 else highest:g}."
            yield "error", "keypoint", summary, f"{_RANGE_FIX} Write 0 for a point that is not seen."


def _wrong_length(length: int, expected: Expected) -> Fault:
    if expected.keypoints:
        summary = f"There are {length} columns, and kpt_shape asks for {5 + math.prod(expected.keypoints)}."
        return "error", "columns", summary, "Write the class, the box and every keypoint, or correct kpt_shape."
    summary = f"There are {length} columns. A box has 5, and a polygon has the class and pairs of values."
    return "error", "columns", summary, "Remove a confidence or a track id. For keypoints, set kpt_shape in the YAML."


def _box_around(polygon: list[float]) -> list[float]:
    """Ultralytics judges a polygon by this box alone."""
    (left, right), (top, bottom) = ((min(axis), max(axis)) for axis in (polygon[::2], polygon[1::2]))
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]


def _box_fault(values: list[float], expected: Expected) -> Fault | None:
    x, y, width, height = values
    box = f"x={x:.7g} y={y:.7g} width={width:.7g} height={height:.7g}"
    side = min(width, height)
    if side < 0:
        return "error", "empty_box", f"The box has a negative size: {box}.", "Check the order of its corners."
    if side == 0 and expected.trainer != "ultralytics":
        return "error", "empty_box", f"The box is empty: {box}.", "Remove it: Darknet's loss takes its logarithm."
    if min(values) < -_TOLERANCE or max(values) > 1 + _TOLERANCE:
        return "error", "range", f"A value is outside the normalised range, 0 to 1: {box}.", _RANGE_FIX
    if expected.trainer == "darknet" and (min(x, y) <= 0 or max(values) > 1):
        return "error", "range", f"A value is outside Darknet's range, above 0 and up to 1: {box}.", _RANGE_FIX
    if min(values) < 0 or max(values) > 1:
        fix = "Clip it. Ultralytics allows 0.01 too much, and its older releases and Darknet allow nothing."
        return "warning", "rounding", f"A value is just outside 0 to 1: {box}.", fix
    if side < _SMALLEST_SIDE:
        return "warning", "tiny_box", f"The box is tiny: {box}.", "Remove it: the training learns nothing from it."
    if max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.5 + _SMALLEST_SIDE:
        fix = "Clip it, and check that x and y are its centre. hank-ai's Darknet stops at such a box."
        return "warning", "edge", f"The box leaves the image: {box}.", fix
    return None
