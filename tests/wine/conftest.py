"""whynan, installed by a Windows pip in a Windows Python, under Wine."""

import contextlib
import os
import pty
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from harness import SUPPORT, TESTS, Job, Ran, environment_folder

from whynan.base.text import without_escapes


def on_windows(path):
    """Wine's drive Z: is the root folder."""
    return "Z:" + str(path).replace("/", "\\")


class WineJob(Job):
    python = ("python",)

    def __init__(self, folder, environment):
        super().__init__(folder)
        self._environment = environment

    def execute(self, *command, environment=None):
        """Into pipes, which on a western Windows carry cp1252."""
        options = {"cwd": self.folder, "env": {**self._environment, **(environment or {})}, "timeout": 280}
        done = subprocess.run(["wine", *command], input="", capture_output=True, encoding="cp1252", **options)
        return Ran(done.returncode, done.stdout, done.stderr, self.report())

    def whynan(self, *words, **options):
        return self.execute("whynan", *words, **options)

    def typed(self, line):
        """As if pasted into cmd.exe."""
        (self.folder / "typed.bat").write_text(f"@{line}\n@exit %errorlevel%\n", newline="\r\n")
        return self.execute("cmd", "/c", "typed.bat")

    def on_console(self, *command):
        """Wine makes a console of a terminal. Returns the exit status and what it showed."""
        screen, terminal = pty.openpty()
        termios.tcsetwinsize(terminal, (50, 200))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        shown = b""
        with subprocess.Popen(["wine", *command], cwd=self.folder, env=self._environment, **streams) as process:
            os.close(terminal)
            with contextlib.suppress(OSError):  # a terminal ends with EIO
                while chunk := os.read(screen, 1 << 16):
                    shown += chunk
        os.close(screen)
        return process.returncode, without_escapes(shown.decode())


@pytest.fixture(scope="session")
def wine(tmp_path_factory):
    """The environment to start Wine in."""
    home = environment_folder("wine")
    environment = {
        **{name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ},
        "LC_ALL": "C.UTF-8",
        "WINEPREFIX": str(home / "prefix"),
        "WINEDEBUG": "-all",
        "WINEPATH": ";".join(on_windows(home / "python" / part) for part in ("", "Scripts", "Library/bin")),
        # No downloads, menu entries or debugger. NumPy needs Microsoft's C library, which comes with this Python.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=;ucrtbase=n,b",
        "KMP_AFFINITY": "disabled",  # Intel's OpenMP cannot read the cores' layout from Wine
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": on_windows(SUPPORT),
    }

    def call(*command):
        subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, check=True)

    wheels = tmp_path_factory.mktemp("wheels")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", wheels, TESTS.parent], check=True)
    # Wine's services would otherwise start with each command, and hold its pipes open.
    Path(environment["WINEPREFIX"]).mkdir(exist_ok=True)
    call("wineserver", "--wait")
    call("wineserver", "--persistent")
    try:
        call("wine", "winecfg", "-v", "win10")
        install = "install", "-q", "--no-index", "--no-deps", "--force-reinstall", on_windows(*wheels.iterdir())
        ran = WineJob(wheels, environment).execute("python", "-m", "pip", *install)
        assert ran.status == 0, ran.stderr
        yield environment
    finally:
        call("wineserver", "--kill")


@pytest.fixture
def job(tmp_path, wine):
    return WineJob(tmp_path, wine)
