"""Everything that the probe changes in a process, so that it can all be taken out again."""

from __future__ import annotations

import functools
import os
from typing import Any, Callable

from . import process

Function = Callable[..., Any]
_ABSENT = object()


class Halt(BaseException):
    """Stops a run inside a program that goes on. No `except Exception` of the script's holds it up."""


class Guest:
    """A temporary guest leaves when a `with` block ends. Any other stays until the process does."""

    def __init__(self, is_temporary: bool = False) -> None:
        self.is_temporary = is_temporary
        self._endings: list[Callable[[], None]] = []
        self._undoings: list[Callable[[], object]] = []

    def replace(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self.on_leaving(lambda: delattr(owner, name) if before is _ABSENT else setattr(owner, name, before))

    def wrap(self, owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
        """`wrap` takes the original and returns its replacement."""
        original = getattr(owner, name)
        self.replace(owner, name, functools.wraps(original)(wrap(original)))

    def on_leaving(self, undo: Callable[[], object]) -> None:
        if self.is_temporary:
            self._undoings.append(undo)

    def follow(self, forked: Callable[[], None], finish: Callable[[], None], trampoline: str | None = None) -> None:
        """`finish` may be called twice. `trampoline` names the framework's function that hands calls to the probe."""
        if self.is_temporary:
            self._endings.append(finish)
            return
        process.at_exit(finish)
        process.hide_probe_in_tracebacks(trampoline)
        process.hide_probe_in_warnings(trampoline)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=forked)

    def stop(self, status: int) -> None:
        if self.is_temporary:
            raise Halt
        process.exit_now(status)

    def leave(self, error: BaseException | None) -> None:
        """`error` is what ended the block."""
        try:
            for finish in self._endings:
                with process.dying_of(error):
                    try:
                        finish()
                    except Halt:
                        finish()
        finally:
            self._endings.clear()
            while self._undoings:
                self._undoings.pop()()
