"""Where Ultralytics looks for splits, images and labels, when it is started from the current folder."""

import json
import os
import sys
from pathlib import Path

from whynan.base.errors import UsageError
from whynan.base.text import read_text
from whynan.dataset.data_yaml import Description
from whynan.dataset.files import short_path
from whynan.dataset.problems import Problems, shortened

_MOST_SETTINGS_BYTES = 1 << 20
_SETTINGS_FOLDERS = {"win32": "~/AppData/Roaming", "darwin": "~/Library/Application Support"}


def root_of(data: Description, problems: Problems) -> Path:
    """A relative `path` starts from the current folder or, if it is not there, from the setting datasets_dir."""
    if not data.root:
        return data.file.parent
    root = Path(data.root)
    if root.is_absolute() or os.path.exists(root):
        return root
    setting = _datasets_setting()
    # The default is a `datasets` where Ultralytics first ran, or beside its clone.
    above = (Path.cwd(), *data.file.absolute().parents, *Path.cwd().parents)
    folders = [*filter(None, [setting]), *(folder / "datasets" for folder in above)]
    found = next((folder for folder in folders if os.path.exists(_real(folder / root))), folders[0])
    if setting and found != setting:
        summary = f"`path` was found under {found}, but Ultralytics' datasets_dir on this machine is {setting}."
        problems.add("warning", "root", data.file, None, summary, "Make `path` absolute, or change datasets_dir.")
    return _real(found / root)


def sources_of(split: str, root: Path, data: Description, problems: Problems) -> list[Path]:
    """The folders and lists of a split that exist."""
    named = data.splits[split]
    sources = []
    for name in named if isinstance(named, list) else [named]:
        source = _real(root / name)
        # Roboflow's exports rely on this second try, which the paths of a list do not get.
        if isinstance(named, str) and not os.path.exists(source):
            source = _real(root / name.removeprefix("../"))
        if os.path.isdir(source) or os.path.isfile(source):
            sources.append(source)
            continue
        summary = f"The {split} images were not found: there is no {shortened(str(short_path(source)))}."
        if data.root:
            summary += f" The root is `path: {shortened(data.root)}`."
        elsewhere = _other_root(name, data)
        if data.settings.get("download") and not elsewhere and not os.path.exists(root):
            problems.add(
                "warning", "download", data.file, None, summary, "Ultralytics will run `download`. Lint again."
            )
        else:
            fix = f"Set `path: {elsewhere}`." if elsewhere else path_fix(f"{data.root or ''}{name}")
            problems.add("error", "missing", data.file, None, summary, fix)
    return sources


def listed_image(line: str, listed_in: Path) -> Path:
    return listed_in.parent / line[2:] if line.startswith("./") else Path(line)


def label_file_of(image: Path) -> Path:
    return label_folder_of(image.parent) / f"{image.stem}.txt"


def label_folder_of(folder: Path) -> Path:
    """The last `images` that follows a separator becomes `labels`. Without one, labels lie beside their images."""
    parts = folder.parts
    depth = next((depth for depth in reversed(range(1, len(parts))) if parts[depth] == "images"), None)
    return folder if depth is None else Path(*parts[:depth], "labels", *parts[depth + 1 :])


def path_fix(name: str) -> str:
    if "\\" in name and os.name != "nt":
        return "Write / in place of each backslash, which separates folders only on Windows."
    return "Correct the path, or run whynan from the folder where you start the training."


def _other_root(name: str, data: Description) -> Path | None:
    """Where the user probably meant, which Ultralytics does not try."""
    bases = (*data.file.absolute().parents, Path.cwd())
    roots = (_real(base / below) for base in bases for below in (data.root or "", ""))
    return next((root for root in roots if os.path.exists(_real(root / name))), None)


def _real(path: Path) -> Path:
    """Links are followed first, so labels are sought beside where a linked split really lies."""
    return Path(os.path.realpath(path))


def _datasets_setting() -> Path | None:
    usual = _SETTINGS_FOLDERS.get(sys.platform) or os.environ.get("XDG_CONFIG_HOME", "~/.config")
    file = Path(os.path.expanduser(os.environ.get("YOLO_CONFIG_DIR") or usual), "Ultralytics", "settings.json")
    try:
        return _real(Path(json.loads(read_text(file, _MOST_SETTINGS_BYTES))["datasets_dir"]))
    except (UsageError, ValueError, LookupError, TypeError):  # Ultralytics then takes its default too
        return None
