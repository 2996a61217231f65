"""Make a diff of a fix's edits, which `git apply` takes in the folder where the command ran."""

import difflib
import io
import os
import tokenize
from pathlib import Path

from whynan.base.schema import Json
from whynan.probe.core.base.secrets import MASK, mask_source
from whynan.probe.core.patches import syntax

# Fewer where they would show a secret. `git apply` needs at least one.
_LINES_OF_CONTEXT = 2, 1
_NO_NEWLINE = b"\n\\ No newline at end of file\n"


def patch_of(stored: list[Json]) -> bytes | None:
    """None if a file is not below this folder, has changed since the training read it, or has a secret there."""
    edits = [syntax.Edit(**{**each, "start": tuple(each["start"]), "end": tuple(each["end"])}) for each in stored]
    if any(MASK in edit.text for edit in edits):
        return None
    try:
        files = dict.fromkeys(edit.file for edit in edits)
        diffs = [_diff(Path(file), [edit for edit in edits if edit.file == file]) for file in files]
    except (OSError, SyntaxError, ValueError):
        return None
    return b"".join(diffs) if all(diffs) else None


def _diff(path: Path, edits: list[syntax.Edit]) -> bytes:
    name, before = os.fsencode(path.resolve().relative_to(Path.cwd().resolve()).as_posix()), path.read_bytes()
    encoding = tokenize.detect_encoding(io.BytesIO(before).readline)[0]
    lines = io.StringIO(before.decode(encoding), newline="").readlines()
    if syntax.digest_of(lines) != edits[0].digest:
        return b""
    after = syntax.edited(lines, edits, "\r\n" if lines[0].endswith("\r\n") else "\n").encode(encoding)
    old, new = (io.BytesIO(each).readlines() for each in (before, after))
    # A tab ends a name that has spaces in it.
    a, b = (prefix + name + b"\t" * (b" " in name) for prefix in (b"a/", b"b/"))
    for context in _LINES_OF_CONTEXT:
        diff = list(difflib.diff_bytes(difflib.unified_diff, old, new, a, b, n=context))
        shown = (line[1:].decode(encoding) for line in diff[2:])
        if all(mask_source(line) == line for line in shown):
            return b"".join(line if line.endswith(b"\n") else line + _NO_NEWLINE for line in diff)
    return b""
