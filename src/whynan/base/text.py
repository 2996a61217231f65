"""Users' files as text, however they were saved."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import webencodings

from whynan.base.errors import UsageError

_CHUNK_BYTES = 1 << 20
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,512}(?:\x07|\x1b\\)|[()][A-Z0-9])")


def decode(chunks: Iterable[bytes]) -> Iterator[str]:
    """UTF-8, or what a byte order mark says, as in PowerShell's UTF-16."""
    text: Iterator[str] = webencodings.iter_decode(chunks, "utf-8", errors="replace")[0]
    return text


def decode_stream(stream: BinaryIO) -> Iterator[str]:
    return decode(iter(partial(stream.read, _CHUNK_BYTES), b""))


def without_escapes(text: str) -> str:
    return _ESCAPES.sub("", text) if "\x1b" in text else text


def read_text(path: Path, most_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            return text_of(file, str(path), most_bytes)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def text_of(file: BinaryIO, name: str, most_bytes: int) -> str:
    """A whole small file, with plain line ends and no colour codes."""
    content = file.read(most_bytes + 1)
    if len(content) > most_bytes:
        raise UsageError(f"{name} is larger than the limit of {most_bytes:,} bytes.")
    text = "".join(decode([content]))
    if is_binary(text):
        raise UsageError(f"{name} is not a text file.")
    return without_escapes(text).replace("\r\n", "\n").replace("\r", "\n")


def is_binary(text: str) -> bool:
    return "\0" in text
