"""Find the Python behind a command such as torchrun."""

import os
import re
import shutil
from pathlib import Path

# pip's .exe is a program, then the interpreter's line, then a small archive that holds the script.
_IN_EXE = re.compile(rb'#!(?:"([^"\r\n]+)"|([^\s"\0]+))([^\r\n\0]*)[\r\n]+PK\x03\x04')
_EXE_TAIL_BYTES = 1 << 13


def python_behind(program: str) -> list[str] | None:
    """The interpreter and its options. None for any other program, and for a launcher of an unknown make."""
    path = Path(shutil.which(program) or program)
    try:
        words = _of_exe(path) if path.suffix.lower() == ".exe" else _of_script(path)
    except OSError:
        return None
    is_python = words and Path(words[0]).name.lower().startswith("python") and shutil.which(words[0])
    return words if is_python else None


def _of_script(path: Path) -> list[str]:
    with path.open("rb") as file:
        first_line = file.readline(1024)
    words = first_line[2:].decode(errors="replace").split() if first_line.startswith(b"#!") else []
    return words[1:] if words and Path(words[0]).name == "env" else words


def _of_exe(path: Path) -> list[str]:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _EXE_TAIL_BYTES))
        found = _IN_EXE.search(file.read())
    if found is None:
        return []
    return [word.decode(errors="replace") for word in (found[1] or found[2], *found[3].split())]
