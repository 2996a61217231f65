"""Hold back the script's signal handlers while the model is not the script's own, as in a float64 replay."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

# A scheduler or a person wants the job to save and end, and will not wait for a diagnosis.
_URGENT_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK"
_URGENT = {getattr(signal, name, None) for name in _URGENT_NAMES}

_waiting: dict[int, None] = {}
_is_deferring = False
_MARK = "_whynan_raised_by_handler"


def is_urgent() -> bool:
    return not _URGENT.isdisjoint(_waiting)


def came_from_handler(error: BaseException) -> bool:
    """Then it is the script's own, and no guard of the probe's may swallow it."""
    return _MARK in vars(error)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Python lets only the main thread change handlers."""
    global _is_deferring
    if _is_deferring or threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: handler for number in signal.valid_signals() if callable(handler := signal.getsignal(number))}
    _is_deferring = True
    try:
        for number in handlers:
            signal.signal(number, lambda arrived, _: _waiting.setdefault(arrived))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        _is_deferring = False
        _deliver(handlers)


def _deliver(handlers: dict[Any, Any]) -> None:
    arrived = list(_waiting)
    _waiting.clear()
    with contextlib.ExitStack() as calls:  # each one runs, even if an earlier one raises
        for number in reversed(arrived):
            calls.callback(_call, handlers[number], number)


def _call(handler: Any, number: int) -> None:
    try:
        handler(number, sys._getframe())
    except Exception as error:
        vars(error)[_MARK] = True
        raise
