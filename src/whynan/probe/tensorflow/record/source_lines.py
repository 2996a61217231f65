"""AutoGraph joins lines that end in a backslash before it numbers them, so the lines below come out too low."""

from __future__ import annotations

import ast
import inspect
from dataclasses import replace
from typing import Any, NamedTuple

from ...core.base.locations import Site

_CONTINUATION = "\\\n"


class _Converted(NamedTuple):
    # Its own name, and those of the functions inside it.
    names: frozenset[str]
    # From each line's number for AutoGraph to its number in the file.
    lines: dict[int, int]


# By file, then by first line.
_converted: dict[str, dict[int, _Converted]] = {}


def note_conversion(source: str, function: Any) -> None:
    """`source` is the text that AutoGraph has parsed. A function that it leaves alone keeps its true lines."""
    if _CONTINUATION in source or getattr(function, "__name__", "<lambda>") == "<lambda>":
        return
    try:
        (lines, first), file = inspect.getsourcelines(function), inspect.getsourcefile(function)
        starts = [first + at for at in range(len(lines)) if not (at and lines[at - 1].endswith(_CONTINUATION))]
        if file is None or len(starts) == len(lines):
            return
        names = frozenset(node.name for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    except (OSError, TypeError, SyntaxError):
        return
    _converted.setdefault(file, {})[first] = _Converted(names, dict(enumerate(starts, first)))


def corrected(site: Site) -> Site:
    """For a frame of the stack that a graph's op was made in."""
    for _, function in sorted(_converted.get(site.file, {}).items(), reverse=True):
        if site.function in function.names and site.line in function.lines:
            return replace(site, line=function.lines[site.line])
    return site
