"""How much memory and disk the probe may take without costing the job any."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator

# Where the system does not say.
_ASSUMED_BYTES = 1 << 30
_SPARE_DISK_BYTES = 16 << 20
_RANKS_HERE = ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE", "LOCAL_SIZE")
# The mount, and the files that hold the limit and the use, in version 2 and in version 1.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
}


def free_memory() -> int:
    """This process's part of what is left, where the machine's ranks share it."""
    counts = (os.environ.get(name, "") for name in _RANKS_HERE)
    ranks = max(1, next((int(count) for count in counts if count.isdigit()), 1))
    if sys.platform == "win32":
        return _left_on_windows() // ranks
    if sys.platform != "linux":
        return _ASSUMED_BYTES
    shared = min((*_fields("/proc/meminfo", "MemAvailable", 1024), *_left_in_cgroups()), default=_ASSUMED_BYTES)
    return max(0, min((shared // ranks, *_left_under_limits())))


def disk_has_room(folder: str, size: int) -> bool:
    """The job's next checkpoint may be as large, and go to the same disk."""
    return shutil.disk_usage(folder).free >= 2 * size + _SPARE_DISK_BYTES


if sys.platform == "win32":

    def _left_on_windows() -> int:
        import ctypes

        # A MEMORYSTATUSEX: its own size, then the total and the free of physical memory, and of what may be committed.
        status = (ctypes.c_uint64 * 8)(64)
        # A library object of our own: the script may have set argument types on the shared one.
        is_known = ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status)
        return int(min(status[2], status[4])) if is_known else _ASSUMED_BYTES


def _left_in_cgroups() -> Iterator[int]:
    for controllers, path in re.findall(r"^\d+:([^:]*):(.*)$", _read("/proc/self/cgroup"), re.MULTILINE):
        mount, limit_name, use_name = _CGROUPS.get(controllers, ("", "", ""))
        parts = path.rstrip("/").split("/")
        for depth in range(len(parts) if mount else 0):
            folder = mount + "/".join(parts[: depth + 1])
            limit, use = (_read(f"{folder}/{name}").strip() for name in (limit_name, use_name))
            if limit.isdigit() and use.isdigit():
                # The kernel drops cached files before it kills anything.
                yield int(limit) - int(use) + sum(_fields(f"{folder}/memory.stat", "inactive_file", 1))


def _left_under_limits() -> Iterator[int]:
    import resource

    for kind, field in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            yield limit - sum(_fields("/proc/self/status", field, 1024))


def _fields(path: str, name: str, unit: int) -> list[int]:
    return [int(number) * unit for number in re.findall(rf"^{name}:?\s+(\d+)", _read(path), re.MULTILINE)]


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""
