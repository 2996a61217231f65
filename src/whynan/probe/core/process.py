"""Being a guest in the user's process: how it ends, and what its tracebacks show."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import random
import sys
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any, Callable, NoReturn

from .sites import PROBE_FOLDER

_MOST_OUTPUT_BYTES = 1 << 30


def exit_now(status: int) -> NoReturn:
    """Exit without unwinding, since a `finally` or an exit handler may save a checkpoint over the good one."""
    files = [held for held in gc.get_objects() if type(held) in (io.TextIOWrapper, io.BufferedWriter)]
    for file in (sys.stdout, sys.stderr, *files):
        with contextlib.suppress(Exception):
            file.flush()
    if "multiprocessing" in sys.modules:
        for child in sys.modules["multiprocessing"].active_children():
            child.terminate()
    os._exit(status)


def at_exit(callback: Callable[[], None]) -> None:
    """Also in multiprocessing's children, which skip `atexit`. The callback may be called twice."""
    import multiprocessing.util

    def in_child(_: object) -> None:
        multiprocessing.util.Finalize(None, callback, exitpriority=0)

    atexit.register(callback)
    if multiprocessing.parent_process() is not None:
        in_child(None)
    multiprocessing.util.register_after_fork(sys.modules[__name__], in_child)


def hide_probe_in_tracebacks(trampoline: str | None = None) -> None:
    """`trampoline` names the framework's function that calls the probe, which then repeats the caller's call."""
    previous = sys.excepthook

    def without_probe(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> Any:
        kept: list[TracebackType] = []
        while trace is not None:
            if not _is_probe(trace.tb_frame):
                kept.append(trace)
            elif kept and kept[-1].tb_frame.f_code.co_name == trampoline:
                del kept[-2:]
            trace = trace.tb_next
        for entry in reversed(kept):
            trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        return previous(kind, error.with_traceback(trace), trace)

    sys.excepthook = without_probe


def hide_probe_in_warnings() -> None:
    """A framework's warning names the frame that called it, which is the probe's where the call passed through."""
    show = warnings._showwarnmsg  # type: ignore[attr-defined]

    def show_at_caller(message: warnings.WarningMessage) -> None:
        if message.filename.startswith(PROBE_FOLDER):
            frames = (at for at in traceback.walk_stack(sys._getframe()) if not _is_probe(at[0]))
            frame, message.lineno = next(frames, (None, message.lineno))
            message.filename = frame.f_code.co_filename if frame else message.filename
        show(message)

    warnings._showwarnmsg = show_at_caller  # type: ignore[attr-defined]


def _is_probe(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(PROBE_FOLDER)


_known_errors: list[BaseException | None] = []


@contextlib.contextmanager
def dying_of(error: BaseException | None) -> Iterator[None]:
    """A notebook's `sys.last_value` is that of some earlier cell."""
    _known_errors.append(error)
    try:
        yield
    finally:
        _known_errors.pop()


def fatal_error() -> BaseException | None:
    """What the script died of, for an exit handler. In a child process it is still on its way up."""
    if _known_errors:
        return _known_errors[-1]
    error = getattr(sys, "last_value", None) or sys.exc_info()[1]
    return error.__context__ if isinstance(error, SystemExit) else error


def seed_generators(seed: int) -> None:
    """Python's and NumPy's. An adapter seeds its framework's."""
    random.seed(seed)
    with contextlib.suppress(ImportError):
        import numpy

        numpy.random.seed(seed)


def copy_output_to(path: str) -> None:
    """Whatever Python code prints from now on. Loggers hold the streams themselves, so those stay the same objects."""
    descriptor, room = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), _MOST_OUTPUT_BYTES

    def copying(write: Callable[[str], int]) -> Callable[[str], int]:
        def write_and_copy(text: str) -> int:
            nonlocal room
            written = write(text)
            if room > 0:
                with contextlib.suppress(OSError):
                    room -= os.write(descriptor, text.encode(errors="replace"))
            return written

        return write_and_copy

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and "write" not in vars(stream):
            stream.write = copying(stream.write)  # type: ignore[method-assign]


def say(message: str) -> None:
    """For when no file can carry it to the launcher. Control characters are shown, not obeyed."""
    with contextlib.suppress(OSError):
        os.write(2, b"whynan: " + message.encode("unicode_escape").replace(b"\\\\", b"\\") + b"\n")
