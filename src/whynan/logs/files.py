"""Reads a log from a file or from standard input."""

import io
import sys
from typing import BinaryIO, cast

from whynan.base.errors import UsageError
from whynan.base.schema import Json
from whynan.base.text import decode_stream
from whynan.logs import events
from whynan.logs.columns import series_in
from whynan.logs.reader import LogReader

_SNIFFED_CHARACTERS = 4096


def diagnose_file(path: str) -> Json:
    name = "Standard input" if path == "-" else path
    try:
        if path == "-":
            return _diagnose(cast(io.BufferedReader, sys.stdin.buffer), name)
        with open(path, "rb") as file:
            return _diagnose(file, name)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _diagnose(stream: io.BufferedReader, name: str) -> Json:
    reader = LogReader(series_in(name))
    if events.is_event_file(stream.peek(events.HEAD_BYTES)[: events.HEAD_BYTES]):
        for line in events.event_lines(stream, name):
            reader.feed(line)
    else:
        _feed_text(reader, stream, name)
    return reader.diagnosis()


def _feed_text(reader: LogReader, stream: BinaryIO, name: str) -> None:
    is_empty = True
    for text in decode_stream(stream):
        if is_empty and _is_binary(text[:_SNIFFED_CHARACTERS]):
            raise UsageError(
                f"{name} is neither text nor a TensorBoard event file. "
                "Unpack it if it is compressed, and save it as UTF-8 if it is text."
            )
        is_empty = is_empty and not text.strip()
        reader.feed(text)
    if is_empty:
        raise UsageError(f"{name} is empty.")


def _is_binary(head: str) -> bool:
    """Processes that share a log file can leave a stray NUL in it."""
    return "\0" in head and 20 * (head.count("\0") + head.count("\ufffd")) > len(head)
