"""Which line of code an operation belongs to."""

from __future__ import annotations

import dis
import os
import sys
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import NamedTuple, Optional, Tuple

from ...paths import PROBE_FOLDER

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_USER, _LIBRARY, _MACHINERY = range(1, 4)
# A named tuple's own constructor is written in Python.
_make_tuple = tuple.__new__

# A code object and an instruction offset: cheap to take at every call, and resolved only for a finding.
Position = Optional[Tuple[CodeType, int]]


class Where(NamedTuple):
    user: Position = None
    inner: Position = None  # the innermost frame outside the framework, which may be a library's

    @property
    def site(self) -> Site | None:
        return site_of(self.user or self.inner)

    def or_else(self, outer: Where) -> Where:
        return Where(self.user or outer.user, self.inner or outer.inner)


@dataclass(frozen=True)
class Site:
    file: str
    line: int
    function: str
    # First line, last line, first column and last column of the expression; known from Python 3.11.
    span: tuple[int, int, int, int] | None = None

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


class Locator:
    def __init__(self, framework_folder: str, generated_code: tuple[str, ...] = ()) -> None:
        self._machinery = (PROBE_FOLDER, framework_folder + os.sep, "<frozen")
        self._generated_code = generated_code
        self._kinds: dict[str, int] = {}

    def here(self) -> Where:
        """The caller's place."""
        return self.locate(sys._getframe(1))

    def locate(self, frame: FrameType | None, stop_at: Container[int] = ()) -> Where:
        """Look outward from `frame`, as far as a code object whose id is in `stop_at`."""
        inner = None
        while frame is not None and not (stop_at and id(frame.f_code) in stop_at):
            code = frame.f_code
            kind = self._kinds.get(code.co_filename)
            if kind is None:
                kind = self._kinds[code.co_filename] = self._classify(code.co_filename)
            if kind == _USER:
                user = (code, frame.f_lasti)
                return _make_tuple(Where, (user, inner or user))
            if kind == _LIBRARY and inner is None:
                inner = (code, frame.f_lasti)
            frame = frame.f_back
        return Where(None, inner)

    def of_position(self, position: tuple[CodeType, int]) -> Where:
        kind = self._classify(position[0].co_filename)
        return Where(position if kind == _USER else None, None if kind == _MACHINERY else position)

    def locate_inner(self, frame: FrameType | None) -> Position:
        """Quicker than `locate` deep inside a library."""
        while frame is not None:
            file = frame.f_code.co_filename
            if (self._kinds.get(file) or self._kinds.setdefault(file, self._classify(file))) != _MACHINERY:
                return frame.f_code, frame.f_lasti
            frame = frame.f_back
        return None

    def choose(self, sites: Iterable[Site]) -> tuple[Site | None, Site | None]:
        """The user's site and the inner one, from a stack that the framework recorded, innermost first."""
        inner = None
        for site in sites:
            kind = self._classify(site.file)
            if kind != _MACHINERY and not site.file.startswith("<"):
                site = replace(site, file=os.path.abspath(site.file))
            if kind == _USER:
                return site, inner or site
            if kind == _LIBRARY and inner is None:
                inner = site
        return None, inner

    def _classify(self, file: str) -> int:
        if file.startswith(self._machinery) or any(part in file for part in self._generated_code):
            return _MACHINERY
        if "site-packages" in file or "dist-packages" in file:
            return _LIBRARY
        return _MACHINERY if file.startswith(_STANDARD_LIBRARY) else _USER


def is_users_file(file: str) -> bool:
    is_installed = "site-packages" in file or "dist-packages" in file
    return not (is_installed or file.startswith((PROBE_FOLDER, _STANDARD_LIBRARY, "<frozen")))


def is_standard_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or _STANDARD_LIBRARY
    return name != "__main__" and file.startswith(_STANDARD_LIBRARY) and "-packages" not in file


def site_of(position: Position) -> Site | None:
    return position and _resolve(position[0].co_filename, *position)


@lru_cache(maxsize=4096)
def _resolve(file: str, code: CodeType, offset: int) -> Site:  # `file` is in the key: code objects compare without it
    lines = [line for start, line in dis.findlinestarts(code) if start <= offset and line]
    span = next(islice(code.co_positions(), offset // 2, None), None) if hasattr(code, "co_positions") else None
    return Site(
        file if file.startswith("<") else os.path.abspath(file),
        lines[-1] if lines else code.co_firstlineno,
        code.co_name,
        span if span and None not in span else None,  # type: ignore[arg-type]
    )
