"""From the user's path to the files of a data set, and from those to the result."""

import os
from pathlib import Path

from whynan.base.errors import UsageError
from whynan.base.schema import REPORT_FORMAT, Json
from whynan.dataset import data_yaml, images, labels, locations
from whynan.dataset.cfg import Cfg, read_sections
from whynan.dataset.files import files_under, numbered_lines
from whynan.dataset.problems import Problems, shortened
from whynan.dataset.splits import Splits

_IMAGE_FOLDERS = ("images", "JPEGImages")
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
    has_pairs = problems.checked["images"] and problems.checked["label_files"]
    if has_pairs and not problems.checked["boxes"] and not problems.by_rule["no_boxes"]:
        problems.add("error", "no_boxes", path, None, "Every label file is empty.", "Export the labels again.")
    if dataset.classes is None and problems.checked["boxes"]:
        problems.not_checked.append("The highest class id: no one number of classes was found.")
    if not problems.checked["cfg"] and not dataset.has_yaml:
        problems.not_checked.append("The cfg: none was read. Give the folder that holds it, or the file.")
    elif problems.checked["cfg"] and gpus == 1:
        problems.not_checked.append("The rate on several GPUs: give their number with --gpus.")
    if problems.checked["images"]:
        problems.not_checked.append("The images' pixels, and whether a box fits its object.")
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
        self.has_yaml = False
        self._is_darknets = False
        self._gpus = gpus
        self._splits = Splits(self.problems)
        self._seen: set[str] = set()

    def check_file(self, file: Path) -> None:
        suffix = file.suffix.lower()
        if suffix == ".data":
            self._check_data(file)
        elif suffix in (".yaml", ".yml"):
            self._check_yaml(file)
        elif suffix == ".cfg" or any(line.startswith("[net") for _, line in numbered_lines(file)):
            Cfg(file, self.problems).check(self._gpus, None)
        elif any(images.is_image(line) for _, line in numbered_lines(file)):
            self.classes = self._named_classes(file.parent)
            self._check_list(file)
        elif any(line[0].isdigit() or labels.numbers_in(line) for _, line in numbered_lines(file)):
            self.classes = self._named_classes(file.parent)
            self._check_labels(file)

    def check_folder(self, folder: Path) -> None:
        files = list(files_under(folder))
        described = [file for file in files if file.suffix.lower() == ".data" and self._has_options(file)]
        cfgs = [Cfg(file, self.problems) for file in files if file.suffix.lower() == ".cfg"]
        cfgs = [cfg for cfg in cfgs if cfg.is_darknets]
        self._is_darknets = bool(cfgs)
        # With several of either, as in Darknet's own folder, which goes with which is not known.
        paired = len(described) == len(cfgs) == 1
        stated = _classes_in_data(described[0]) if paired else None
        in_cfgs = {cfg.check(self._gpus, stated) for cfg in cfgs}
        self.classes = (in_cfgs.pop() if len(in_cfgs) == 1 else None) or self._named_classes(folder)
        for file in described:
            self._check_data(file)
        for file in files:
            if file.suffix.lower() in (".yaml", ".yml") and data_yaml.describes_data(file):
                described.append(file)
                self._check_yaml(file)
        if not described:
            self._check_loose(files)

    def _check_loose(self, files: list[Path]) -> None:
        for file in files:
            if images.is_image(file.name):
                self._check_image(file)
        has_images, has_labels = (bool(self.problems.checked[kind]) for kind in ("images", "label_files"))
        for file in files:
            if file.suffix.lower() != ".txt" or os.path.abspath(file) in self._seen:
                continue
            if images.is_image(next((line for _, line in Problems().lines_of(file)), "")):
                self._check_list(file)
            elif labels.looks_like_labels(file):
                if has_images:
                    severity = "warning" if has_labels else "error"
                    self.problems.add(severity, "no_image", file, None, "No image has these labels.", "Check its name.")
                self._check_labels(file)

    @staticmethod
    def _has_options(file: Path) -> bool:
        try:
            return "train" in read_sections(file)[0].options
        except UsageError:  # other programs use the suffix too
            return False

    def _check_data(self, file: Path) -> None:
        self._is_darknets = True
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

    def _check_yaml(self, file: Path) -> None:
        self.has_yaml = True
        if data := data_yaml.read(file, self.problems):
            self.classes = data.expected.classes
            self._splits.check(data)

    def _check_labels(self, file: Path) -> None:
        labels.check_labels(
            file, labels.Expected(self.classes, "darknet" if self._is_darknets else None), self.problems
        )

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
        images.check_start(image, self.problems)
        label_file = _label_file_of(image) if image.name else None
        if label_file is None:
            fix = "Add it, empty if the image shows no object. hank-ai's Darknet stops without it."
            self.problems.add("warning", "no_labels", image, None, "The image has no label file.", fix)
        elif self._is_new(label_file):
            self._check_labels(label_file)

    def _is_new(self, file: Path) -> bool:
        known = len(self._seen)
        self._seen.add(os.path.abspath(file))
        return len(self._seen) > known

    def _find(self, name: str, named_in: Path, line: int | None) -> Path | None:
        """Paths are relative to where the trainer is started, which is not known: near the naming file, or here."""
        name = name.strip("\"'").replace("\\", "/")
        near = named_in.parent
        bases = (near, Path(), *near.absolute().parents)
        found = next((base / name for base in bases if os.path.exists(base / name)), None)
        if found is None:
            fix = locations.path_fix(name)
            self.problems.add("error", "missing", named_in, line, f"There is no {shortened(name)}.", fix)
        return found

    def _named_classes(self, folder: Path) -> int | None:
        lists = [*folder.glob("*.names"), *folder.glob("classes.txt"), *folder.glob("*/classes.txt")]
        counts = {sum(1 for _ in self.problems.lines_of(file)) for file in lists}
        return counts.pop() or None if len(counts) == 1 else None


def _label_file_of(image: Path) -> Path | None:
    """At the same place under `labels`, or beside the image. Darknet's forks differ, so either counts."""
    beside = image.with_suffix(".txt")
    for path in (beside, beside.absolute()):
        for depth in reversed(range(len(path.parts))):
            if path.parts[depth] in _IMAGE_FOLDERS:
                moved = Path(*path.parts[:depth], "labels", *path.parts[depth + 1 :])
                if os.path.exists(moved):
                    return moved
    return beside if os.path.exists(beside) else None


def _classes_in_data(file: Path) -> int | None:
    text = read_sections(file)[0].options.get("classes", (0, ""))[1]
    return int(text) if text.isdecimal() and len(text) < 10 else None
