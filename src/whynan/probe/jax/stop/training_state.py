"""The state before a step: held in memory, or on disk where the step consumes it and a copy would be large."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
import time
import zipfile
from collections.abc import Iterable, Mapping
from typing import IO, Any, BinaryIO, Callable

import jax
import jax.numpy as jnp
import numpy as np

from ...core.base import free_space
from ...core.base.rate_limit import RateLimit
from ...core.record.snapshots import SHARE_OF_MEMORY
from ...core.stop.rescue import NoRescue
from ..base import internals
from ..detect import measure
from ..detect.models import Model
from ..record.call import Call

_SNAPSHOT_TIME = 0.01
# Until a snapshot has been timed: a slow disk's speed, and how long one may take however young the run is.
_BYTES_A_SECOND, _FREE_SECONDS = 200e6, 5.0


class HeldState:
    suffix, device_seconds = ".npz", 0.0

    def __init__(self, call: Call, live: Callable[[], Iterable[tuple[str, Any]]]) -> None:
        """`live` gives the arrays that the script now trains, by their keys."""
        self._variables, self._live = call.variables, live
        self._arrays: Mapping[str, Any] = call.state()
        self.on_accelerator = any(each.platform != "cpu" for each in call.devices)

    def size(self, whole: bool) -> int:
        return _size_of(self._arrays)

    def copy_to_host(self) -> None:
        if _are_local(self._arrays):
            self._arrays = {key: np.array(_on_host(each)) for key, each in self._arrays.items()}
        else:
            self._arrays = {}

    def write(self, file: BinaryIO) -> None:
        if not self._arrays or not _are_local(self._arrays):
            raise NoRescue("parts of the weights are in other processes")
        _write(self._arrays, file)

    def move_to_file(self, path: str) -> None:
        self._arrays = np.load(path)

    def load_lines(self, path: str) -> list[str]:
        return self._variables.load_lines(path)

    def recall(self, key: str) -> Any:
        return self._arrays.get(key)

    def put_back(self) -> bool:
        live = [(key, each) for key, each in self._live() if isinstance(each, jax.Array) and not each.is_deleted()]
        if all(measure.is_finite(each) for _, each in live) or not all(key in self._arrays for key, _ in live):
            return False
        return all(internals.overwrite(each, self._arrays[key]) for key, each in live)


class Snapshot:
    """Its file has no name, so it goes when the process does. It is too old to be put back over a later checkpoint."""

    suffix, on_accelerator, device_seconds = ".npz", False, 0.0

    def __init__(self, call: Call, model: Model, folder: str, updates: int) -> None:
        self.model, self.updates, self._variables = model, updates, call.variables
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        _write(call.state(), self._file)
        self._file.flush()

    def size(self, whole: bool) -> int:
        return os.fstat(self._file.fileno()).st_size * whole

    def copy_to_host(self) -> None:
        pass

    def write(self, file: BinaryIO) -> None:
        self._file.seek(0)
        shutil.copyfileobj(self._file, file)

    def move_to_file(self, path: str) -> None:
        pass

    def load_lines(self, path: str) -> list[str]:
        return self._variables.load_lines(path)

    def recall(self, key: str) -> Any:
        self._file.seek(0)
        with np.load(self._file) as saved:
            return saved.get(key)

    def put_back(self) -> bool:
        return False

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, OSError):
            self._file.close()


class Snapshots:
    """The latest one for each set of shapes."""

    def __init__(self, folder: str) -> None:
        self._folder, self._began = folder, time.monotonic()
        self._limit = RateLimit(_SNAPSHOT_TIME)
        self._latest: dict[Any, Snapshot] = {}

    def of(self, model: Model) -> Snapshot | None:
        latest = self._latest.get(model.shapes)
        return latest if latest and latest.model is model else None

    def take_if_due(self, call: Call, model: Model, updates: int) -> bool:
        if not self._limit.allows:
            return False
        with self._limit.timing():
            state = call.state()
            size, seconds = _size_of(state), max(_FREE_SECONDS, _SNAPSHOT_TIME * (time.monotonic() - self._began))
            if not _are_local(state) or (not self._latest and size > _BYTES_A_SECOND * seconds):
                return False
            try:
                if self._has_room(size):
                    self._latest[model.shapes] = Snapshot(call, model, self._folder, updates)
                    return True
            except (OSError, MemoryError):
                pass
            self._latest.clear()  # the job's own checkpoints come first
            return False

    def _has_room(self, size: int) -> bool:
        in_memory = _is_in_memory(self._folder) and size > SHARE_OF_MEMORY / 2 * free_space.free_memory()
        return not in_memory and free_space.disk_has_room(self._folder, 2 * size)


def _is_in_memory(folder: str) -> bool:
    with contextlib.suppress(OSError), open("/proc/mounts") as mounts:
        for mount in re.findall(r"^\S+ (\S+) (?:tmpfs|ramfs) ", mounts.read(), re.MULTILINE):
            if os.path.realpath(folder).startswith(mount) and os.stat(mount).st_dev == os.stat(folder).st_dev:
                return True
    return False


def _is_numpys(dtype: Any) -> bool:
    return bool(np.dtype(dtype).type.__module__ == "numpy")


def _size_of(arrays: Mapping[str, Any]) -> int:
    return sum(each.nbytes if _is_numpys(each.dtype) else 4 * each.size for each in arrays.values())


def _are_local(arrays: Mapping[str, Any]) -> bool:
    return all(getattr(each, "is_fully_addressable", True) for each in arrays.values())


def _on_host(array: Any) -> Any:
    """Through a second handle on the same buffers, since an array keeps the host's copy for as long as it lives."""
    if isinstance(array, jax.Array):
        parts = [shard.data for shard in array.addressable_shards]
        array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)
    with jax.transfer_guard("allow"):
        return np.asarray(array)


def _write(arrays: Mapping[str, Any], file: IO[bytes]) -> None:
    """As `np.savez` does, with one array on the host at a time. The format has no bfloat16 or float8."""
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            values = _on_host(array)
            if not _is_numpys(values.dtype):
                values = values.astype(np.float32 if jnp.issubdtype(values.dtype, jnp.floating) else np.int32)
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, values, allow_pickle=False)
