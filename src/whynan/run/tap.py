"""Read a command's output as it passes, for commands that the probe may not be able to enter."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from whynan.base import text
from whynan.base.schema import Json
from whynan.launch.launchers import python_behind
from whynan.run import windows_console

_STDOUT, _STDERR = 1, 2
_DRAIN_SECONDS = 1.0
_IGNORES_PYTHONPATH = frozenset("IES")
_TAKES_A_VALUE = frozenset("cmWX")


def is_needed(command: list[str]) -> bool:
    """False where the probe is sure to get in. Such a command keeps whynan's own streams."""
    if not Path(command[0]).name.lower().startswith(("python", "pypy")):
        python = python_behind(command[0])
        return python is None or is_needed(python)
    if _IGNORES_PYTHONPATH & set(_interpreter_flags(command[1:])):
        return True
    return subprocess.run([command[0], "-S", "-c", "import sys; sys.exit(sys.version_info < (3, 8))"]).returncode != 0


def _interpreter_flags(arguments: list[str]) -> Iterator[str]:
    words = iter(arguments)
    for word in words:
        if not word.startswith("-") or word.startswith("--"):
            return
        for place, letter in enumerate(word[1:], 2):
            if letter in "cm":
                return
            if letter in _TAKES_A_VALUE:
                if place == len(word):
                    next(words, None)
                break
            yield letter


class Tap:
    """A terminal stays a terminal to the command, and a pipe stays a pipe."""

    def __init__(self) -> None:
        from whynan.logs.reader import LogReader

        self._reader = LogReader()
        self._lock = threading.Lock()
        self._writing: set[int] = set()
        self.failure: Exception | None = None
        # One channel serves both streams where they go to the same place, which keeps their order.
        targets = [_STDOUT] if os.path.sameopenfile(_STDOUT, _STDERR) and os.name != "nt" else [_STDOUT, _STDERR]
        self._channels = {target: _open_channel(target) for target in targets}
        self._threads = [threading.Thread(target=self._pump, args=(target,), daemon=True) for target in targets]
        self.follow_window_size()

    def around(self, command: list[str], environment: dict[str, str]) -> tuple[list[str], dict[str, Any]]:
        """The command and its options for Popen. Into a pipe, a program would hold its lines back for kilobytes."""
        write_ends = [write_end for _, write_end in self._channels.values()]
        if not os.isatty(write_ends[0]):
            environment = {**environment, "PYTHONUNBUFFERED": "1"}
            if sys.platform == "linux" and shutil.which("stdbuf"):
                command = ["stdbuf", "-oL", *command]
        if windows_console.is_console(_STDOUT):
            environment = {**environment, **windows_console.PYTHON_AS_ON_A_CONSOLE}
        return command, {"env": environment, "stdout": write_ends[0], "stderr": write_ends[-1]}

    def start(self) -> None:
        for (_, write_end), thread in zip(self._channels.values(), self._threads, strict=True):
            os.close(write_end)
            thread.start()

    def follow_window_size(self) -> None:
        if sys.platform != "win32":
            import fcntl
            import termios

            for target, (read_end, _) in self._channels.items():
                if os.isatty(target):
                    with contextlib.suppress(OSError):
                        fcntl.ioctl(read_end, termios.TIOCSWINSZ, fcntl.ioctl(target, termios.TIOCGWINSZ, bytes(8)))

    def _pump(self, target: int) -> None:
        for piece in text.decode(self._passed_on(target)):
            if self.failure is None:
                try:
                    with self._lock:
                        self._reader.feed(piece)
                except Exception as error:  # the output must keep flowing
                    self.failure = error

    def _passed_on(self, target: int) -> Iterator[bytes]:
        read_end = self._channels[target][0]
        is_console = windows_console.is_console(target)
        recoder = windows_console.Recoder(os.device_encoding(target) or "oem") if is_console else None
        # A terminal ends with EIO. If our own reader has gone, closing tells the command so.
        # On a Windows console, `open` takes UTF-8, where `os.write` would show it in the code page.
        with contextlib.suppress(OSError), open(target, "wb", closefd=False) as stream:
            while chunk := os.read(read_end, 1 << 16):
                self._writing.add(target)
                stream.write(recoder.to_utf8(chunk) if recoder else chunk)
                stream.flush()
                self._writing.discard(target)
                yield chunk
        self._writing.discard(target)
        if not os.isatty(target):
            os.close(read_end)

    @property
    def fatal_streak(self) -> int:
        with self._lock:
            return 0 if self.failure else self._reader.fatal_streak

    def finish(self) -> Json | None:
        ended = time.monotonic()
        for target, thread in zip(self._channels, self._threads, strict=True):
            # A process left in the background may hold the channel open. A slow reader of ours is waited for.
            while thread.is_alive() and (target in self._writing or time.monotonic() < ended + _DRAIN_SECONDS):
                ended = time.monotonic() if target in self._writing else ended
                thread.join(0.02)
        with self._lock:
            if self.failure is not None:
                return None
            self._reader.feed("\n")
            return self._reader.diagnosis()


def _open_channel(target: int) -> tuple[int, int]:
    if sys.platform == "win32" or not os.isatty(target):
        return os.pipe()
    import tty

    read_end, write_end = os.openpty()
    tty.setraw(write_end)  # the real terminal translates line ends
    return read_end, write_end
