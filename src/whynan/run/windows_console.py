"""Pass a command's output from a pipe on to a Windows console, as if it had written there itself."""

import codecs
import os
import sys

# What Python uses on a console. On a pipe it would take the ANSI code page, which has no emoji and no bars.
PYTHON_AS_ON_A_CONSOLE = {"PYTHONIOENCODING": "utf-8:surrogateescape"}


def is_console(descriptor: int) -> bool:
    return sys.platform == "win32" and os.isatty(descriptor)


class Recoder:
    """Python writes UTF-8, and other programs the console's code page."""

    def __init__(self, code_page: str) -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")()
        self._code_page = code_page

    def to_utf8(self, chunk: bytes) -> bytes:
        """Whole characters only. The start of one is held until its end comes."""
        try:
            return self._utf8.decode(chunk).encode()
        except UnicodeDecodeError:
            held = self._utf8.getstate()[0]
            self._utf8.reset()
            return (held + chunk).decode(self._code_page, "replace").encode()
