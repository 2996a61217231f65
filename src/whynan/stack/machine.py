"""Read the stack of this machine: the driver, the kernel's log, and what an interpreter loads."""

import json
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from whynan.base.errors import UsageError
from whynan.base.schema import Json
from whynan.base.text import decode
from whynan.launch.command import BOOT_FOLDER
from whynan.stack import nvml
from whynan.stack.model import Gpu, Stack

FRAMEWORKS = ("torch", "tensorflow", "megengine", "jax")
IMPORT_SECONDS = 60.0
_TOOL_SECONDS = 3.0
_KERNEL_LOGS = (["dmesg"], ["journalctl", "--dmesg", "--quiet", "--no-pager", "--lines=20000"])
_KERNEL_LINE = re.compile(r"NVRM|IO_PAGE_FAULT")


def read_hardware() -> tuple[Stack, list[str]]:
    """The stack without any framework, and what could not be checked."""
    driver = nvml.read_driver()
    stack = Stack(gpus=[_gpu(card) for card in driver.cards], text=driver.failure or "")
    stack.note("driver", driver.version)
    stack.note("system", platform.system())
    stack.note("macos", platform.mac_ver()[0])
    stack.note("apple_silicon", platform.system() == "Darwin" and platform.machine() == "arm64" and "yes")
    if not (driver.version or driver.failure):
        return stack, ["NVIDIA cards: there is no NVIDIA driver here, which is fine on a machine without one."]
    gaps = [f"NVIDIA cards: the driver did not answer ({driver.failure})."] if driver.failure else []
    if not driver.failure and not driver.cards:
        gaps.append("NVIDIA cards: the driver shows none.")
    if any("ecc_uncorrected" not in card.error_counters for card in driver.cards):
        gaps.append("Memory errors: a card here does not count them. Only `whynan burn` can test it.")
    records = _kernel_records()
    if records is None:
        gaps.append("Xid records: the kernel log is not readable. Try `sudo dmesg | whynan env -`.")
    stack.text += f"\n{records or ''}"
    return stack, gaps


def _gpu(card: nvml.Card) -> Gpu:
    signs = {**card.error_counters, **card.states, "temperature": card.temperature or 0}
    return Gpu(card.name, card.capability, str(card.index), signs)


def _kernel_records() -> str | None:
    for command in _KERNEL_LOGS:
        if log := output_of(command):
            return "\n".join(filter(_KERNEL_LINE.search, log.splitlines()))
    return None


def output_of(command: list[str]) -> str | None:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TOOL_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return "".join(decode([done.stdout]))


def list_packages(python: str) -> Json:
    if shutil.which(python) is None:
        raise UsageError(f"There is no interpreter {python}.")
    answer, failure = ask_interpreter(python, "packages")
    if "python" not in answer:
        raise UsageError(f"{python} did not answer as a Python interpreter: it {failure or 'printed nothing'}.")
    return answer


def ask_interpreter(python: str, subject: str) -> tuple[Json, str | None]:
    """What it had answered by the time it ended, and how it failed if it did. Each framework gets its own process."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "answer.jsonl")
        path.touch()
        command = [python, str(BOOT_FOLDER / "describe_interpreter.py"), subject, str(path)]
        # No pipes: a process that the framework left behind would hold them open.
        quiet = subprocess.DEVNULL
        try:
            status = subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, timeout=IMPORT_SECONDS).returncode
            failure = f"ended with status {status}" if status else None
        except subprocess.TimeoutExpired:
            failure = f"did not answer in {IMPORT_SECONDS:g} s"
        except OSError as error:
            failure = f"could not start ({error.strerror})"
        answer: Json = {}
        for line in path.read_bytes().split(b"\n")[:-1]:
            answer |= json.loads(line)
    return answer, f"raised {answer.pop('error')}" if "error" in answer else failure
