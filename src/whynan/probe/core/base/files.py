"""Files that hold weights or data, which other users of a shared machine must not read."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)


@contextlib.contextmanager
def private_file(path: str) -> Iterator[BinaryIO]:
    """A file that only its owner can ever read. It appears at `path` whole, or not at all."""
    # Not `tempfile`, whose import would bring `random` into the user's process.
    draft = f"{path}.{os.urandom(4).hex()}.tmp"
    descriptor = os.open(draft, _NEW_FILE, 0o600)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.remove(draft)
        raise
