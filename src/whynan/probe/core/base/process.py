"""Being a guest in the user's process: how it ends, and what its tracebacks show."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import itertools
import os
import platform
import random
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any, Callable, NoReturn, TypeVar

from ...paths import PROBE_FOLDER
from .evidence import masked

Entry = TypeVar("Entry")
_MOST_OUTPUT_BYTES = 1 << 30
_REGISTRY = "__warningregistry__"


def exit_now(status: int) -> NoReturn:
    """For a trial run of a few steps, whose `finally` or exit handler must not save over a trained model."""
    files = [held for held in gc.get_objects() if type(held) in (io.TextIOWrapper, io.BufferedWriter)]
    for file in (sys.stdout, sys.stderr, *files):
        with contextlib.suppress(Exception):
            file.flush()
    if "multiprocessing" in sys.modules:
        for child in sys.modules["multiprocessing"].active_children():
            child.terminate()
    os._exit(status)


def other_threads_are_idle() -> bool:
    """Of those that Python would wait for at exit. One that waits on a lock or a queue has no work in hand."""
    frames = sys._current_frames()
    others = (each for each in threading.enumerate() if not each.daemon and each is not threading.main_thread())
    places = (frames[each.ident].f_globals.get("__name__", "") for each in others if each.ident in frames)
    return all(place.partition(".")[0] in ("threading", "queue", "selectors", "concurrent") for place in places)


def has_exited(host: str, pid: int) -> bool:
    """False where that cannot be known."""
    if host != platform.node() or os.name != "posix":
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def at_exit(callback: Callable[[], None]) -> None:
    """Also in multiprocessing's children, which skip `atexit`. The callback may be called twice."""
    import multiprocessing.util

    def in_child(_: object) -> None:
        multiprocessing.util.Finalize(None, callback, exitpriority=0)

    atexit.register(callback)
    if multiprocessing.parent_process() is not None:
        in_child(None)
    multiprocessing.util.register_after_fork(sys.modules[__name__], in_child)


def hide_probe_in_tracebacks(trampoline: str | None) -> None:
    previous = sys.excepthook

    def without_probe(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> Any:
        entries: list[TracebackType] = []
        while trace is not None:
            entries.append(trace)
            trace = trace.tb_next
        for entry in reversed(_as_if_unwatched([(entry.tb_frame, entry) for entry in entries], trampoline)):
            trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        return previous(kind, error.with_traceback(trace), trace)

    sys.excepthook = without_probe


def hide_probe_in_warnings(trampoline: str | None) -> None:
    """A framework's warning names the frame that called it, which is the probe's where the call passed through."""
    show = warnings._showwarnmsg  # type: ignore[attr-defined]

    def show_at_caller(message: warnings.WarningMessage) -> None:
        named = message.filename, message.lineno
        stack = traceback.walk_stack(sys._getframe()) if message.filename.startswith(PROBE_FOLDER) else ()
        outward = list(itertools.dropwhile(lambda at: (at[0].f_code.co_filename, at[1]) != named, stack))
        callers = _as_if_unwatched([(at[0], at) for at in reversed(outward)], trampoline)
        if callers:
            (probe, probes_line), (caller, message.lineno) = outward[0], callers[-1]
            message.filename, kind = caller.f_code.co_filename, (str(message.message), message.category)
            # Python shows a warning once for each line, and all of the script's lines share the probe's.
            if probe.f_globals.get(_REGISTRY, {}).pop((*kind, probes_line), None):
                shown = caller.f_globals.setdefault(_REGISTRY, {})
                if shown.get((*kind, message.lineno)):
                    return
                shown[(*kind, message.lineno)] = True
        show(message)

    warnings._showwarnmsg = show_at_caller  # type: ignore[attr-defined]


def _as_if_unwatched(stack: list[tuple[FrameType, Entry]], trampoline: str | None) -> list[Entry]:
    """Outermost first. `trampoline` names the functions that hand a call to the probe, which then repeats it."""
    kept: list[tuple[str, Entry]] = []
    for frame, entry in stack:
        name, follows_trampoline = frame.f_code.co_name, bool(kept) and kept[-1][0] == trampoline
        if name == trampoline and follows_trampoline:  # the probe's own has left it to the framework's
            kept[-1] = name, entry
        elif name == trampoline or not _is_probe(frame):
            kept.append((name, entry))
        elif follows_trampoline:
            del kept[-2:]
    return [entry for _, entry in kept]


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
    descriptor, room = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), _MOST_OUTPUT_BYTES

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
        os.write(2, b"whynan: " + masked(message).encode("unicode_escape").replace(b"\\\\", b"\\") + b"\n")
