"""The YAML file that describes a data set to Ultralytics."""

import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from whynan.base.errors import UsageError
from whynan.base.schema import Json
from whynan.base.text import read_text
from whynan.dataset.labels import Expected
from whynan.dataset.problems import Problems, shortened

_MOST_BYTES = 4 << 20
_MOST_NESTED = 100
# The one that Ultralytics prefers. Unlike Python's, it takes a tab after a colon.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_KEY = re.compile(r"^[ \t{]*[\"']?(train|val|names|nc)[\"']?[ \t]*:", re.MULTILINE | re.IGNORECASE)
_SPLITS, _CLASSES = {"train", "val"}, {"names", "nc"}
_KINDS = {
    "path": (str, "one path"),
    **dict.fromkeys(("train", "val", "test"), (str | list, "a path or a list of paths")),
    "names": (list | dict, "a list, or a mapping from class ids to names"),
    **dict.fromkeys(("kpt_shape", "flip_idx"), (list, "a list")),
}


@dataclass
class Description:
    file: Path
    root: str | None
    splits: dict[str, str | list[str]]
    expected: Expected
    settings: Json


def describes_data(file: Path) -> bool:
    """Other programs keep YAML files nearby too. One that does not parse is known by how its lines begin."""
    try:
        text = read_text(file, _MOST_BYTES)
    except UsageError:
        return False
    try:
        keys = {
            str(key).lower() for key, value in _parse(text).items() if key == "names" or not isinstance(value, dict)
        }
    except _SyntaxError:
        keys = {key.lower() for key in _KEY.findall(text)}
    has_splits, has_classes = bool(keys & _SPLITS), bool(keys & _CLASSES)
    return (has_splits and has_classes) or (file.stem.lower() in ("data", "dataset") and (has_splits or has_classes))


def read(file: Path, problems: Problems) -> Description | None:
    """None if Ultralytics cannot load the file at all."""
    try:
        settings = _parse(read_text(file, _MOST_BYTES))
    except _SyntaxError as error:
        if not describes_data(file):
            raise UsageError(f"{file} is not valid YAML: {error}.") from None
        fix = "Look there and just above for an open bracket or quote, a tab, or a backslash in double quotes."
        problems.add("error", "yaml", file, error.line, f"The YAML does not parse: {error}.", fix)
        return None
    if not {str(key).lower() for key in settings} & (_SPLITS | _CLASSES):
        raise UsageError(f"{file} describes no data set: it has no `train`, `val` or `names`.")
    settings.setdefault("val", settings.get("validation"))
    wrong = [key for key in _KINDS if not _has_right_kind(key, settings.get(key))]
    for key in wrong:
        summary = f"`{key}` must be {_KINDS[key][1]}."
        problems.add("error", "yaml_key", file, None, summary, "Correct it. Put a number that is a name in quotes.")
    if wrong:
        return None
    splits = {key: settings[key] for key in ("train", "val") if settings.get(key)}
    for key in sorted(_SPLITS - splits.keys()):
        summary = f"The key `{key}` is missing or empty, and Ultralytics requires it."
        problems.add("error", "yaml_key", file, None, summary, f"Add `{key}:` with a folder or a list of images.")
    expected = Expected(_classes(file, settings, problems), "ultralytics", _keypoints(file, settings, problems))
    return Description(file, settings.get("path"), splits, expected, settings)


class _SyntaxError(Exception):
    def __init__(self, cause: Exception) -> None:
        words = [cause.context, cause.problem] if isinstance(cause, yaml.MarkedYAMLError) else [str(cause)]
        super().__init__(shortened(", ".join(filter(None, words))))
        mark = getattr(cause, "context_mark", None) or getattr(cause, "problem_mark", None)
        self.line: int | None = mark.line + 1 if mark else None


def _parse(text: str) -> Json:
    """Ultralytics forgives control characters, and Python's None in place of null."""
    text = yaml.reader.Reader.NON_PRINTABLE.sub("", text)
    try:
        _check_depth(text)
        settings = yaml.load(text, _LOADER)
    except Exception as error:  # a bad date or tag raises what Python's own types raise
        raise _SyntaxError(error) from None
    if not isinstance(settings, dict):
        return {}
    return {key: None if value == "None" else value for key, value in settings.items()}


def _check_depth(text: str) -> None:
    """The C loader would overflow its stack, where Python's raises."""
    depth = 0
    for event in yaml.parse(text, _LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MOST_NESTED:
            raise ValueError("it is nested too deeply")


def _has_right_kind(key: str, value: object) -> bool:
    if key in ("path", "train", "val", "test"):
        paths = value if isinstance(value, list) else [value or ""]
        if not all(isinstance(path, str) and "\0" not in path for path in paths):
            return False
    return value is None or isinstance(value, _KINDS[key][0])


def _classes(file: Path, settings: Json, problems: Problems) -> int | None:
    names, stated = settings.get("names"), _whole(settings.get("nc"))
    count = stated if names is None else len(names)
    fault = None
    if "nc" in settings and stated is None:
        fault = "`nc` is not a whole number."
    elif not count or count < 0:
        fault = "The class names are missing: there must be `names` or `nc`, with at least one class."
    elif stated not in (None, count):
        fault = f"nc is {stated}, and there are {count} names."
    elif isinstance(names, dict) and set(map(_whole, names)) != set(range(count)):
        fault = f"The class ids under `names` must run from 0 to {count - 1}, with no gap."
    if fault:
        problems.add("error", "names", file, None, fault, "Give each class one name, and count from 0.")
    return count if count and count > 0 else None


def _keypoints(file: Path, settings: Json, problems: Problems) -> tuple[int, int] | None:
    match settings.get("kpt_shape"):
        case None:
            return None
        case [int(count), (2 | 3) as values] if count > 0:
            return count, int(values)
    summary = "`kpt_shape` must give the number of keypoints, then 2 or 3 for the values of each."
    problems.add("error", "yaml_key", file, None, summary, "Write, for example, kpt_shape: [17, 3].")
    return None


def _whole(value: object) -> int | None:
    try:
        number = float(value) if isinstance(value, int | float | str) else 0.5
    except (ValueError, OverflowError):
        return None
    return int(number) if number.is_integer() else None
