"""Finding and reading the files of a data set."""

import os
from collections.abc import Iterator
from pathlib import Path

from whynan.base.text import read_text

_MOST_FILE_BYTES = 256 << 20


def numbered_lines(file: Path) -> Iterator[tuple[int, str]]:
    return ((number, line.strip()) for number, line in unstripped_lines(file))


def unstripped_lines(file: Path) -> Iterator[tuple[int, str]]:
    lines = enumerate(read_text(file, _MOST_FILE_BYTES).split("\n"), 1)
    return ((number, line) for number, line in lines if line.strip())


def is_utf16(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            return stream.read(2) in (b"\xff\xfe", b"\xfe\xff")
    except OSError:  # told when its lines are read
        return False


def files_under(folder: Path) -> Iterator[Path]:
    """Data sets are often linked in, so links are followed, each folder once."""
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        is_new = os.path.realpath(parent) not in visited
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if is_new and not name.startswith("."))


def short_path(path: Path) -> Path:
    """From the current folder, if it lies within."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
