"""Discard what a replay prints and logs, and nothing that the script's other threads do meanwhile."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any, Callable


class _Stream:
    def __init__(self, stream: Any, is_replaying: Callable[[], bool]) -> None:
        self._stream, self._is_replaying = stream, is_replaying

    def write(self, text: str) -> Any:
        return len(text) if self._is_replaying() or self._stream is None else self._stream.write(text)

    def writelines(self, lines: Any) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    # A framework's own threads, which run the backward pass, show as dummies.
    others = {each.ident for each in threading.enumerate() if type(each).__name__ != "_DummyThread"}
    others.discard(threading.get_ident())
    is_muting = True

    def is_replaying() -> bool:
        return is_muting and threading.get_ident() not in others

    def handle(logger: logging.Logger, record: logging.LogRecord) -> None:
        if not is_replaying():
            handle_record(logger, record)

    handle_record, streams = logging.Logger.handle, (sys.stdout, sys.stderr)
    logging.Logger.handle = handle  # type: ignore[method-assign, assignment]
    sys.stdout, sys.stderr = (_Stream(stream, is_replaying) for stream in streams)
    try:
        with warnings.catch_warnings():
            yield
    finally:
        is_muting = False  # a logger made meanwhile holds on to the stand-in stream
        sys.stdout, sys.stderr = streams
        logging.Logger.handle = handle_record  # type: ignore[method-assign]
