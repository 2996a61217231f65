"""Run a data set's code in a forked process, where it cannot disturb the training.

The child has its own random streams and its own copy of every object. What a fork leaves shared is cut off: the offsets
of open files, sockets and pipes, and writing to the disk.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import signal
import stat
import sys
import time
import warnings
from multiprocessing import Pipe
from typing import Any, Callable, NoReturn

from ..base import signals
from ..base.errors import NotRun

CAN_FORK = sys.platform == "linux"
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_CHANGES = frozenset({"os.remove", "os.rename", "os.rmdir", "os.truncate", "os.link", "os.symlink", "shutil.rmtree"})
# A stream that is read again over the network or from another program may be a queue, and lose its messages.
_REACHES_OUT = frozenset({"socket.connect", "socket.sendto", "subprocess.Popen", "os.system"})
# In a child: the files that it has opened to read, since this was last emptied.
opened: list[str] = []
_is_child = False


class Child:
    """Calls the methods of the object that `make` returns there."""

    def __init__(self, make: Callable[[], Any], is_stream: bool) -> None:
        self._pipe, theirs = Pipe()
        try:
            with warnings.catch_warnings():  # JAX and Python warn of threads, at each DataLoader's fork too
                warnings.simplefilter("ignore")
                self._pid = os.fork()
        except OSError as error:
            raise NotRun(f"no process could be started to read the data set ({error.strerror})") from None
        if not self._pid:
            _serve(theirs, make, is_stream)
        theirs.close()

    def send(self, method: str, *args: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` will say that it has ended
            self._pipe.send_bytes(pickle.dumps((method, args)))

    def receive(self, deadline: float) -> Any:
        try:
            while not self._pipe.poll(0.05):
                if time.monotonic() > deadline or signals.is_urgent():
                    self.close()
                    raise NotRun("the time budget ran out")
            trouble, result = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            raise NotRun("the process that read the data set has ended") from None
        if trouble:
            raise NotRun(trouble)
        return result

    def close(self) -> None:
        if not self._pipe.closed:
            self._pipe.close()
            with contextlib.suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)


def _serve(pipe: Any, make: Callable[[], Any], is_stream: bool) -> NoReturn:
    global _is_child
    _is_child = True
    try:
        gc.freeze()  # the finaliser of an inherited object may delete a folder, or end the loader's workers
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        _unshare_descriptors(pipe.fileno())
        sys.dont_write_bytecode = True
        sys.addaudithook(_guard(_CHANGES | _REACHES_OUT if is_stream else _CHANGES))
        server = None
        while True:
            method, args = pickle.loads(pipe.recv_bytes())
            try:
                server = server or make()
                answer = pickle.dumps((None, getattr(server, method)(*args)))
            except Exception as error:
                answer = pickle.dumps((trouble_of(error), None))
            pipe.send_bytes(answer)
    finally:
        os._exit(0)


def instances_of(kind: type) -> list[Any]:
    """The collector lists no frozen object, and in a child all that were inherited are frozen."""
    if not _is_child:
        return [each for each in gc.get_objects() if type(each) is kind]
    gc.disable()
    gc.unfreeze()
    try:
        return [each for each in gc.get_objects() if type(each) is kind]
    finally:
        gc.freeze()
        gc.enable()


def trouble_of(error: Exception) -> str:
    text = str(error) if isinstance(error, NotRun) else f"reading the data set again raised {type(error).__name__}"
    return text[:200]


def _unshare_descriptors(kept: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            mode = os.fstat(number).st_mode
            if number in (kept, nothing) or stat.S_ISDIR(mode):
                continue
            own = nothing
            with contextlib.suppress(OSError):
                if stat.S_ISREG(mode) and number > 2 and _is_readable(number):
                    own = os.open(f"/proc/self/fd/{number}", os.O_RDONLY)
                    os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, number)
            if own != nothing:
                os.close(own)


def _is_readable(descriptor: int) -> bool:
    import fcntl

    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY


def _guard(refused: frozenset[str]) -> Callable[[str, tuple[Any, ...]], None]:
    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(args[0], int):
            if not args[2] & _WRITING:
                opened.append(os.fsdecode(args[0]))
            elif os.fsdecode(args[0]) != os.devnull:
                raise NotRun("the data set writes files as it loads, so it was not read again")
        elif event in refused:
            raise NotRun(f"the data set calls {event} as it loads, so it was not read again")

    return audit
