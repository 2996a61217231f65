"""Follow a replay into the threads that a module starts for its replicas. Modes belong to one thread."""

from __future__ import annotations

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable

# A replica that makes no progress for this long is waiting for another, which is then let in.
_PATIENCE_SECONDS = 1.0


class _Replica(threading.local):
    number: int | None = None


current = _Replica()


def follow(
    undo: contextlib.ExitStack, enter: Callable[[], contextlib.AbstractContextManager[Any]], progress: Callable[[], int]
) -> None:
    """Each piece of work runs inside `enter()`, and to its end before the next starts, so a trace has one order."""
    owner, numbers = threading.get_ident(), itertools.count()
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit
    submitting = False

    def as_replica(work: Callable[..., Any], done: threading.Event) -> Callable[..., Any]:
        number = next(numbers)

        def run(*args: Any, **kwargs: Any) -> Any:
            current.number = number
            try:
                with enter():
                    return work(*args, **kwargs)
            finally:
                current.number = None
                done.set()

        return run

    def wait_for(done: threading.Event) -> None:
        seen = None
        while seen != progress():
            seen = progress()
            if done.wait(_PATIENCE_SECONDS):
                return

    def start_replica(thread: threading.Thread) -> None:
        if threading.get_ident() != owner or submitting or thread.daemon:
            return start(thread)
        done = threading.Event()
        thread.run = as_replica(thread.run, done)  # type: ignore[method-assign]
        start(thread)
        return wait_for(done)

    def submit_replica(pool: ThreadPoolExecutor, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal submitting
        if threading.get_ident() != owner:
            return submit(pool, work, *args, **kwargs)
        done, submitting = threading.Event(), True
        try:
            future = submit(pool, as_replica(work, done), *args, **kwargs)
        finally:
            submitting = False
        wait_for(done)
        return future

    for kind, name, replacement in (
        (threading.Thread, "start", start_replica),
        (ThreadPoolExecutor, "submit", submit_replica),
    ):
        undo.callback(setattr, kind, name, getattr(kind, name))
        setattr(kind, name, replacement)
