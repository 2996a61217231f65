"""Everything that the probe changes in a process, so that it can all be taken out again."""

from __future__ import annotations

import functools
import operator
import os
import sys
import traceback
from types import FunctionType, ModuleType
from typing import Any, Callable, NoReturn

from ...paths import PROBE_FOLDER
from . import process
from .stop_policy import FOUND_EXIT_STATUS

Function = Callable[..., Any]
_ABSENT = object()


class Halt(BaseException):
    """Stops a run inside a program that goes on. No `except Exception` of the script's holds it up."""


class StoppedByWhynan(KeyboardInterrupt, SystemExit):
    """The script's handlers take it for Ctrl-C. If none does, Python exits with its status and no traceback."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.code = status  # the first base's constructor knows of none


class TaskStoppedByWhynan(Exception):
    """A `multiprocessing.Pool` waits for ever for a task that ends in anything but an Exception."""


class _MethodOfLocalClass:
    """Cloudpickle sends a class of the script's whole, and must find the script's own method in it."""

    def __init__(self, replacement: Function, original: Any) -> None:
        self._replacement, self._original = replacement, original

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self._replacement.__get__(instance, owner)

    def __reduce__(self) -> Any:
        return operator.getitem, ((self._original,), 0)


def _picklable(owner: Any, name: str, value: Any, before: Any) -> Any:
    """A function is pickled as the name that leads to it, so it takes the name of the place where it stands."""
    is_class_method = type(value) is classmethod
    function = value.__func__ if is_class_method else value
    if type(function) is not FunctionType or not function.__code__.co_filename.startswith(PROBE_FOLDER):
        return value
    if isinstance(owner, ModuleType):
        function.__module__, function.__qualname__ = owner.__name__, name
    elif isinstance(owner, type):
        if (owner.__module__ == "__main__" or "<locals>" in owner.__qualname__) and not is_class_method:
            return _MethodOfLocalClass(value, getattr(owner, name) if before is _ABSENT else before)
        function.__module__ = owner.__module__
        function.__qualname__ = f"{owner.__qualname__}.{name}" + ".__func__" * is_class_method
    return value


class Patcher:
    """A temporary guest leaves when a `with` block ends. Any other stays until the process does."""

    def __init__(self, is_temporary: bool = False) -> None:
        self.is_temporary = is_temporary
        self._endings: list[Callable[[], None]] = []
        self._undoings: list[Callable[[], object]] = []

    def replace(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, _picklable(owner, name, value, before))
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

    def stop(self) -> NoReturn:
        if self.is_temporary:
            raise Halt
        callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        if any(frame.f_globals.get("__name__") == "multiprocessing.pool" for frame in callers):
            raise TaskStoppedByWhynan("whynan stopped this training; its report says why")
        raise StoppedByWhynan(FOUND_EXIT_STATUS)

    def leave(self, error: BaseException | None) -> None:
        """`error` is what ended the block."""
        try:
            for finish in self._endings:
                with process.dying_of(error):
                    finish()
        finally:
            self._endings.clear()
            while self._undoings:
                self._undoings.pop()()
