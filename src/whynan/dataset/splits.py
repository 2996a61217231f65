"""The train and val splits of an Ultralytics data set, judged as its loader judges them."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from whynan.base.errors import UsageError
from whynan.dataset import images, labels, locations
from whynan.dataset.data_yaml import Description
from whynan.dataset.files import files_under, is_utf16, short_path, unstripped_lines
from whynan.dataset.problems import Problems, shortened


class Splits:
    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        # Splits and YAML files share images, whose faults are told once.
        self._images: set[str] = set()
        self._shapes: dict[tuple[str, labels.Expected], Counter[str]] = {}

    def check(self, data: Description) -> None:
        root = locations.root_of(data, self._problems)
        for split in data.splits:
            if sources := locations.sources_of(split, root, data, self._problems):
                self._check_split(split, sources, root, data)
        if data.settings.get("test"):
            self._problems.not_checked.append(f"The test split of {data.file}, which training does not read.")

    def _check_split(self, split: str, sources: list[Path], root: Path, data: Description) -> None:
        found = [image for source in sources for image in self._images_in(source)]
        if not found:
            summary = f"The {split} split is empty: it has no images in a format that Ultralytics reads."
            fix = "Point it at a folder of images, such as JPEG or PNG, or at a text file that lists them."
            self._problems.add("error", "empty_split", short_path(sources[0]), None, summary, fix)
            return
        label_files = {image: locations.label_file_of(image) for image in found}
        labelled = {file: self._shapes_in(file, data) for file in label_files.values() if os.path.isfile(file)}
        if not labelled and _has_pixel_labels(root, data):
            self._problems.not_checked.append(f"The masks or depth maps of the {split} split.")
            return
        self._check_totals(split, label_files, labelled, short_path(sources[0]))
        for folder in filter(os.path.isdir, sources):
            self._check_strays(locations.label_folder_of(folder), labelled)

    def _check_totals(
        self, split: str, label_files: dict[Path, Path], labelled: dict[Path, Counter[str]], place: Path
    ) -> None:
        # Ultralytics goes on with an unlabelled val split, though its scores then mean nothing.
        severity = "error" if split == "train" else "warning"
        shapes = {shape for counts in labelled.values() for shape in counts}
        if not labelled:
            image, file = map(short_path, next(iter(label_files.items())))
            summary = f"No labels were found for the {split} split: none of its images has a label file."
            self._problems.add(severity, "unlabelled", place, None, summary, f"Put the labels of {image} in {file}.")
            return
        if not shapes:
            summary = f"Every label file of the {split} split is empty."
            self._problems.add(severity, "no_boxes", place, None, summary, "Export the labels again.")
        if {"box", "polygon"} <= shapes:
            summary = f"The {split} split has both boxes and polygons. It can train a detector, but no segmenter."
            self._problems.add("warning", "mixed_split", place, None, summary, "To segment, write polygons only.")
        for image, file in label_files.items():
            if file not in labelled:
                summary, fix = (
                    "The image has no label file.",
                    "Nothing, if it shows no object: it counts as background.",
                )
                self._problems.add("warning", "no_labels", short_path(image), None, summary, fix)

    def _check_strays(self, folder: Path, labelled: dict[Path, Counter[str]]) -> None:
        for file in files_under(folder):
            if file.suffix.lower() == ".txt" and file not in labelled and labels.looks_like_labels(file):
                fix = "Check its name, letter case included, and that its image is in a format that Ultralytics reads."
                self._problems.add("warning", "no_image", short_path(file), None, "No image has these labels.", fix)

    def _images_in(self, source: Path) -> Iterator[Path]:
        for image in files_under(source) if source.is_dir() else self._listed_in(source):
            if not images.is_ultralytics_image(image.name):
                continue
            if os.path.abspath(image) not in self._images:
                self._images.add(os.path.abspath(image))
                images.check_for_ultralytics(short_path(image), self._problems)
            yield image

    def _listed_in(self, source: Path) -> Iterator[Path]:
        file = short_path(source)
        try:
            if is_utf16(file):
                raise UsageError(f"{file} is in UTF-16, which Ultralytics cannot read.")
            lines = list(unstripped_lines(file))
        except UsageError as error:
            self._problems.add("error", "unreadable", file, None, str(error), "Save the list as text, in UTF-8.")
            return
        for place, (number, line) in enumerate(lines):
            # Ultralytics trims the ends of the whole list, and not those of each line.
            line = line.lstrip() if place == 0 else line
            line = line.rstrip() if place == len(lines) - 1 else line
            image = locations.listed_image(line, source)
            if not images.is_ultralytics_image(line):
                summary = f"Ultralytics skips this line, which does not end as an image's name: {shortened(line)!r}"
                self._problems.add("warning", "skipped", file, number, summary, "Write the path alone, without quotes.")
            elif os.path.isfile(image):
                yield image
            else:
                summary = f"There is no {shortened(line)}. Ultralytics drops the missing image as corrupt."
                fix = f"{locations.path_fix(line)} Only a line that begins with ./ starts from the list's folder."
                self._problems.add("error", "missing", file, number, summary, fix)

    def _shapes_in(self, file: Path, data: Description) -> Counter[str]:
        key = (os.path.abspath(file), data.expected)
        if key not in self._shapes:
            self._shapes[key] = labels.check_labels(short_path(file), data.expected, self._problems)
        return self._shapes[key]


def _has_pixel_labels(root: Path, data: Description) -> bool:
    """Semantic segmentation and depth estimation have images for labels."""
    folders = (data.settings.get("masks_dir") or "masks", "depth")
    return any(os.path.isdir(root / str(folder)) for folder in folders)
