"""From the user's path to the files of a data set, and from those to the result."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from whynan.base.errors import UsageError
from whynan.base.schema import REPORT_FORMAT, Json
from whynan.base.text import read_text
from whynan.dataset import labels
from whynan.dataset.cfg import Cfg, read_sections
from whynan.dataset.problems import Problems, exists, numbered_lines, shortened

_MOST_YAML_BYTES = 4 << 20
_KINDS = "a folder, a .cfg, .data or .yaml file, a list of images, or a label file"


def lint(path: Path, gpus: int) -> Json:
    dataset = _Dataset(gpus)
    if os.path.isdir(path):
        dataset.check_folder(path)
    else:
        dataset.check_file(path)
    problems = dataset.problems
    if not problems.checked and not problems.listed:
        raise UsageError(f"There are no labels, images or cfg in {path}. Give {_KINDS}.")
    if problems.checked["images"] and problems.checked["label_files"] and not problems.checked["boxes"]:
        problems.add("error", "no_boxes", path, None, "Every label file is empty.", "Export the labels again.")
    if dataset.classes is None and problems.checked["boxes"]:
        problems.not_checked.append("The highest class id: no one number of classes was found.")
    if not problems.checked["cfg"]:
        problems.not_checked.append("The cfg: none was read. Give the folder that holds it, or the file.")
    elif gpus == 1:
        problems.not_checked.append("The rate on several GPUs: give their number with --gpus.")
    if problems.checked["images"]:
        problems.not_checked.append("The images beyond their first bytes, and whether a box fits its object.")
    elif not problems.checked["label_files"]:
        problems.not_checked.append("Labels and images: none were read.")
    return {
        "format": REPORT_FORMAT,
        "errors": problems.by_severity["error"],
        "warnings": problems.by_severity["warning"],
        "problems": problems.listed,
        "counts": dict(problems.by_rule),
        "checked": {name: problems.checked[name] for name in ("cfg", "images", "label_files", "boxes")},
        "not_checked": problems.not_checked,
    }


class _Dataset:
    def __init__(self, gpus: int) -> None:
        self.problems = Problems()
        self.classes: int | None = None
        self._gpus = gpus
        self._seen: set[str] = set()

    def check_file(self, file: Path) -> None:
        suffix = file.suffix.lower()
        if suffix == ".data":
            self._check_data(file)
        elif suffix in (".yaml", ".yml"):
            self._check_yaml(file, _load_yaml(file))
        elif suffix == ".cfg" or any(line.startswith("[net") for _, line in numbered_lines(file)):
            Cfg(file, self.problems).check(self._gpus, None)
        elif any(_is_image(line) for _, line in numbered_lines(file)):
            self.classes = self._named_classes(file.parent)
            self._check_list(file)
        elif any(line[0].isdigit() or labels.numbers_in(line) for _, line in numbered_lines(file)):
            self.classes = self._named_classes(file.parent)
            labels.check_labels(file, self.classes, self.problems)

    def check_folder(self, folder: Path) -> None:
        files = list(_files_under(folder))
        described = [file for file in files if file.suffix.lower() == ".data" and self._has_options(file)]
        cfgs = [Cfg(file, self.problems) for file in files if file.suffix.lower() == ".cfg"]
        cfgs = [cfg for cfg in cfgs if cfg.is_darknets]
        # With several of either, as in Darknet's own folder, which goes with which is not known.
        paired = len(described) == len(cfgs) == 1
        stated = _classes_in_data(described[0]) if paired else None
        in_cfgs = {cfg.check(self._gpus, stated) for cfg in cfgs}
        self.classes = (in_cfgs.pop() if len(in_cfgs) == 1 else None) or self._named_classes(folder)
        for file in described:
            self._check_data(file)
        for file in files:
            if file.suffix.lower() in (".yaml", ".yml") and (settings := _describes_data(file)):
                described.append(file)
                self._check_yaml(file, settings)
        if not described:
            self._check_loose(files)

    def _check_loose(self, files: list[Path]) -> None:
        for file in files:
            if _is_image(file.name):
                self._check_image(file)
        has_images = bool(self.problems.checked["images"])
        for file in files:
            if file.suffix.lower() != ".txt" or os.path.abspath(file) in self._seen:
                continue
            first = next((line for _, line in Problems().lines_of(file)), "")
            if _is_image(first):
                self._check_list(file)
            elif len(labels.numbers_in(first) or ()) >= 4 or (first[:1].isdigit() and "labels" in file.parts):
                if has_images:
                    self.problems.add(
                        "warning", "no_image", file, None, "No image has these labels.", "Check its name."
                    )
                labels.check_labels(file, self.classes, self.problems)

    @staticmethod
    def _has_options(file: Path) -> bool:
        try:
            return "train" in read_sections(file)[0].options
        except UsageError:  # other programs use the suffix too
            return False

    def _check_data(self, file: Path) -> None:
        options = read_sections(file)[0].options
        self.classes = _classes_in_data(file) or self.classes
        for key, (line, name) in options.items():
            if key not in ("train", "valid", "names") or (found := self._find(name, file, line)) is None:
                continue
            if key != "names":
                self._check_list(found)
            elif self.classes not in (None, named := sum(1 for _ in self.problems.lines_of(found))):
                summary = f"There are {self.classes} classes, and {named} names in {found}."
                self.problems.add("error", "names", file, line, summary, "Give each class one name.")

    def _check_yaml(self, file: Path, settings: Json) -> None:
        names, stated = settings.get("names"), settings.get("nc")
        self.classes = len(names) if isinstance(names, list | dict) else stated if isinstance(stated, int) else None
        if isinstance(stated, int) and stated != self.classes:
            summary = f"nc is {stated}, and there are {self.classes} names."
            self.problems.add("error", "names", file, None, summary, "Give each class one name.")
        root = settings.get("path")
        for split in (settings.get(key) for key in ("train", "val")):
            for name in split if isinstance(split, list) else [split]:
                found = (
                    self._find(name, file, None, root if isinstance(root, str) else "")
                    if isinstance(name, str)
                    else None
                )
                if found and found.is_dir():
                    for image in filter(lambda each: _is_image(each.name), _files_under(found)):
                        self._check_image(image)
                elif found:
                    self._check_list(found)

    def _check_list(self, file: Path) -> None:
        if not self._is_new(file):
            return
        line = 0
        for line, name in self.problems.lines_of(file):
            if image := self._find(name, file, line):
                self._check_image(image)
        if not line:
            self.problems.add("error", "empty_list", file, None, "It lists no images.", "Write one path on each line.")

    def _check_image(self, image: Path) -> None:
        if not self._is_new(image):
            return
        labels.check_image(image, self.problems)
        label_file = labels.label_file_of(image) if image.name else None
        if label_file is None:
            fix = "Add it, empty if the image shows no object. hank-ai's Darknet stops without it."
            self.problems.add("warning", "no_labels", image, None, "The image has no label file.", fix)
        elif self._is_new(label_file):
            labels.check_labels(label_file, self.classes, self.problems)

    def _is_new(self, file: Path) -> bool:
        known = len(self._seen)
        self._seen.add(os.path.abspath(file))
        return len(self._seen) > known

    def _find(self, name: str, named_in: Path, line: int | None, root: str = "") -> Path | None:
        """Paths are relative to where the trainer is started, which is not known: near the naming file, or here."""
        name = name.strip("\"'").replace("\\", "/")
        near = named_in.parent
        # Ultralytics also tries a path without its leading ../, which Roboflow's exports rely on.
        names = (Path(root, name), Path(name), Path(name.removeprefix("../")))
        bases = (near, Path(), *near.absolute().parents)
        found = next((base / each for base in bases for each in names if exists(base / each)), None)
        if found is None:
            fix = "Correct the path, or run whynan from the folder where you start the training."
            self.problems.add("error", "missing", named_in, line, f"There is no {shortened(name)}.", fix)
        return found

    def _named_classes(self, folder: Path) -> int | None:
        lists = [*folder.glob("*.names"), *folder.glob("classes.txt"), *folder.glob("*/classes.txt")]
        counts = {sum(1 for _ in self.problems.lines_of(file)) for file in lists}
        return counts.pop() or None if len(counts) == 1 else None


def _is_image(name: str) -> bool:
    return os.path.splitext(name.strip("\"'"))[1].lower() in labels.IMAGE_SUFFIXES


def _files_under(folder: Path) -> Iterator[Path]:
    """Data sets are often linked in, so links are followed, each folder once."""
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        is_new = os.path.realpath(parent) not in visited
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if is_new and not name.startswith("."))


def _classes_in_data(file: Path) -> int | None:
    text = read_sections(file)[0].options.get("classes", (0, ""))[1]
    return int(text) if text.isdecimal() and len(text) < 10 else None


def _load_yaml(file: Path) -> Json:
    try:
        settings: Any = yaml.safe_load(read_text(file, _MOST_YAML_BYTES))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UsageError(f"{file} is not valid YAML: {shortened(' '.join(str(error).split()))}") from None
    return settings if isinstance(settings, dict) else {}


def _describes_data(file: Path) -> Json | None:
    try:
        settings = _load_yaml(file)
    except UsageError:  # some other program's
        return None
    return settings if "train" in settings and {"names", "nc"} & set(settings) else None
