"""Images and their label files. A label line is `class x_centre y_centre width height`, relative to the image."""

import math
from pathlib import Path

from whynan.dataset.problems import Problems, exists, shortened

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm"}
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"BM", b"II*\0", b"MM\0*", b"RIFF", b"GIF8", b"P3", b"P5", b"P6")
_IMAGE_FOLDERS = ("images", "JPEGImages")
# pjreddie's Darknet drops smaller boxes. Labelling tools also round an edge out by about as much.
_SMALLEST_SIDE = 0.001
_LINE_FIX = "Write `class x_centre y_centre width height`, with spaces between and a point for decimals."


def label_file_of(image: Path) -> Path | None:
    """Beside the image, or at the same place under `labels`."""
    beside = image.with_suffix(".txt")
    for path in (beside, beside.absolute()):
        for depth in reversed(range(len(path.parts))):
            if path.parts[depth] in _IMAGE_FOLDERS:
                moved = Path(*path.parts[:depth], "labels", *path.parts[depth + 1 :])
                if exists(moved):
                    return moved
    return beside if exists(beside) else None


def check_image(image: Path, problems: Problems) -> None:
    problems.checked["images"] += 1
    try:
        with image.open("rb") as file:
            fault = None if file.read(4).startswith(_IMAGE_STARTS) else "The file is empty, or is no image."
    except OSError as error:
        fault = f"Cannot read the image: {error.strerror}."
    if fault:
        problems.add("error", "image", image, None, fault, "Restore the image, or leave it out.")


def check_labels(file: Path, classes: int | None, problems: Problems) -> None:
    problems.checked["label_files"] += 1
    for number, line in problems.lines_of(file):
        problems.checked["boxes"] += 1
        values = numbers_in(line)
        if values is None or len(values) < 5:
            problems.add("error", "syntax", file, number, f"This is no label: {shortened(line)}", _LINE_FIX)
            continue
        for severity, rule, summary, fix in _faults_of(values, classes):
            problems.add(severity, rule, file, number, summary, fix)


def numbers_in(line: str) -> list[float] | None:
    try:
        return [float(word) for word in line.split()]
    except ValueError:
        return None


def _faults_of(values: list[float], classes: int | None) -> list[tuple[str, str, str, str]]:
    if not all(map(math.isfinite, values)):
        return [("error", "not_finite", "A value is NaN or Inf.", "Look for a division by 0 in the converter.")]
    faults = []
    class_id = values[0]
    if not class_id.is_integer() or not 0 <= class_id < (math.inf if classes is None else classes):
        allowed = "from 0" if classes is None else f"from 0 to {classes - 1}"
        summary = f"The class id {class_id:g} is not a whole number {allowed}."
        faults.append(("error", "class_id", summary, "Count classes from 0, or raise the number of classes."))
    if len(values) > 5:
        summary = f"There are {len(values)} values, where a box has 5. The others were not checked."
        return [*faults, ("hint", "not_a_box", summary, "That is right for polygons and keypoints only.")]
    x, y, width, height = values[1:]
    box = f"x={x:g} y={y:g} width={width:g} height={height:g}"
    if min(width, height) <= 0:
        faults.append(("error", "empty_box", f"The box is empty: {box}.", "Remove it: the loss takes its logarithm."))
    elif min(x, y) <= 0 or max(x, y, width, height) > 1:
        faults.append(("error", "range", f"A value is outside (0, 1]: {box}.", "Divide pixels by the image's size."))
    elif min(width, height) < _SMALLEST_SIDE:
        faults.append(("warning", "tiny_box", f"The box is tiny: {box}.", "Remove it: Darknet skips it in silence."))
    elif max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.5 + _SMALLEST_SIDE:
        fix = "Clip it, and check that x and y are its centre. hank-ai's Darknet stops at such a box."
        faults.append(("warning", "edge", f"The box leaves the image: {box}.", fix))
    return faults
