"""Make the command get each signal once, and make whynan end the way the command ended."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NoReturn

import psutil

_RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_LONGEST_SLEEP_SECONDS = 0.05
_GRACE_SECONDS = 5
_WRAPPERS = ("sh", "bash", "dash", "zsh", "ksh", "fish", "cmd", "powershell", "pwsh", "time", "timeout", "make")
_BYSTANDERS = ("tee", "cat", "grep", "sed", "tail", "sleep", "conhost")


class Relay:
    """A terminal or a scheduler signals every process of the job; `kill PID` signals whynan alone.

    A handler cannot tell which it was. So an idle witness process stands by: if the signal killed it too, the
    command has had its own.
    """

    def __init__(self) -> None:
        self.child: subprocess.Popen[bytes] | None = None
        self.was_signalled = False
        self._received: list[int] = []
        self._witness = _start_witness()

    def receive(self, number: int, frame: FrameType | None) -> None:
        self.was_signalled = True
        self._received.append(number)

    def pass_on(self) -> None:
        # On Windows there is no witness, and the console has told the command itself.
        while self._received and self._witness is not None and self.child is not None:
            number = self._received.pop(0)
            try:
                self._witness.wait(0.1)
            except subprocess.TimeoutExpired:
                self.child.send_signal(number)
            else:
                self._witness = _start_witness()

    def close(self) -> None:
        if self._witness is not None:
            self._witness.communicate()


def _start_witness() -> "subprocess.Popen[bytes] | None":
    if os.name == "nt":
        return None
    # It ends when its input closes, so it cannot outlive whynan.
    return subprocess.Popen(["/bin/sh", "-c", "ulimit -c 0; read _"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)


@contextlib.contextmanager
def relayed() -> Iterator[Relay]:
    relay = Relay()
    numbers = [getattr(signal, name) for name in _RELAYED if hasattr(signal, name)]
    # A signal that is ignored, as under nohup, must stay ignored for the command to inherit that.
    previous = {n: signal.signal(n, relay.receive) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield relay
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        relay.close()


def has_ended(child: "subprocess.Popen[bytes]", wait_seconds: float = 0.1) -> bool:
    until = time.monotonic() + wait_seconds
    # `wait` with a timeout wakes seven times as often, on a core that the training may share.
    while child.poll() is None and (left := until - time.monotonic()) > 0:
        time.sleep(min(left, _LONGEST_SLEEP_SECONDS))
    return child.returncode is not None


def ask_trainer_to_end(child: "subprocess.Popen[bytes]") -> bool:
    """One SIGTERM, to the program under any shells. If there are several, the log does not say which is dead."""
    with contextlib.suppress(psutil.Error, OSError):  # psutil passes on the errors of Windows that it does not know
        command = psutil.Process(child.pid)
        programs = (command.children() and _programs_under(command)) or [command]
        if len(programs) == 1:
            programs[0].terminate()
            return True
    return False


def _programs_under(process: psutil.Process) -> list[psutil.Process]:
    name = Path(process.exe() or process.name()).stem.lower()
    if name in _WRAPPERS or process.name() in _WRAPPERS:
        return [program for each in process.children() for program in _programs_under(each)]
    return [] if name in _BYSTANDERS else [process]


def end_tree(child: "subprocess.Popen[bytes]") -> None:
    descendants = []
    with contextlib.suppress(psutil.Error):
        descendants = psutil.Process(child.pid).children(recursive=True)
    child.terminate()
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.terminate()
    has_ended(child, _GRACE_SECONDS)
    child.kill()
    for process in psutil.wait_procs(descendants, timeout=1)[1]:
        with contextlib.suppress(psutil.Error):
            process.kill()


def exit_as(status: int) -> NoReturn:
    """A negative status is death by a signal, which shells and schedulers tell apart from an exit."""
    if status < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the core that matters is the command's
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    # A crash on Windows is unsigned, such as 0xC0000005, which Python before late 2024 would turn into -1.
    sys.exit(status - (1 << 32) if status >= 1 << 31 else status)
