"""The last finite state as NumPy arrays, and its rescue file, an .npz that loads without running code."""

from __future__ import annotations

import gc
import sys
import zipfile
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Callable

import numpy as np

from ...core.stop.rescue import NoRescue


@dataclass
class Kept:
    # A tensor of the framework's until it is copied to the host.
    value: Any
    size: int
    is_weight: bool
    # Gives the script's own tensor an array, if that tensor still exists.
    put: Callable[[Any], None]
    # Stands for the elements of a buffer or a slot that were corrupted before the weights were.
    neutral: float = 0.0


@dataclass
class Layout:
    # By name in the file: the key of a kept value, and the tensor to read if there is none.
    arrays: dict[str, tuple[Hashable, Any]] = field(default_factory=dict)
    # They follow the line that opens the file as `rescued`.
    lines: list[str] = field(default_factory=list)


class ArrayState:
    """A `rescue.TrainingState`. An adapter adds the three methods that know its framework."""

    suffix, device_seconds = ".npz", 0.0

    def __init__(self, kept: dict[Hashable, Kept], on_accelerator: bool) -> None:
        self.kept, self.on_accelerator = kept, on_accelerator
        self._lines: list[str] = []
        self._names: dict[Hashable, str] = {}
        self._path: str | None = None

    def to_array(self, tensor: Any) -> Any:
        raise NotImplementedError

    def bytes_of(self, tensor: Any) -> int:
        raise NotImplementedError

    def layout(self) -> Layout:
        raise NotImplementedError

    def size(self, whole: bool) -> int:
        named = self.layout().arrays.values() if whole else ()
        frozen = sum(self.bytes_of(tensor) for key, tensor in named if key not in self.kept)
        return frozen + sum(each.size for each in self.kept.values())

    def copy_to_host(self) -> None:
        for each in self.kept.values():
            each.value = np.array(self.to_array(each.value))

    def _array(self, key: Hashable) -> Any:
        if self._path is not None:
            with np.load(self._path) as file:
                return file[self._names[key]]
        value = self.kept[key].value
        return _storable(value if isinstance(value, np.ndarray) else self.to_array(value))

    def is_finite(self, key: Hashable) -> bool:
        return key in self.kept and bool(np.isfinite(self._array(key)).all())

    def _healed_step(self, key: Hashable) -> Any:
        array, kept = self._array(key), self.kept[key]
        if kept.is_weight or array.dtype.kind != "f" or np.isfinite(array).all():
            return array
        return np.where(np.isfinite(array), array, kept.neutral).astype(array.dtype)

    def _has_sound_weights(self) -> bool:
        """An infinity may be a mask."""
        return not any(np.isnan(self._array(key)).any() for key, each in self.kept.items() if each.is_weight)

    def write(self, file: BinaryIO) -> None:
        if not self._has_sound_weights():
            raise NoRescue("the weights were already corrupted when they were first seen")
        layout = self.layout()
        self._lines, self._names = layout.lines, {key: name for name, (key, _) in layout.arrays.items()}
        for number, key in enumerate([key for key in self.kept if key not in self._names]):
            self._names[key] = f"other/{number}"
            layout.arrays[self._names[key]] = key, None
        # Not `np.savez`, which needs them all in memory at once.
        with zipfile.ZipFile(file, "w") as archive:
            for name, (key, tensor) in layout.arrays.items():
                is_array = isinstance(tensor, np.ndarray)
                array = self._healed_step(key) if key in self.kept else tensor if is_array else self.to_array(tensor)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _storable(array), allow_pickle=False)

    def move_to_file(self, path: str) -> None:
        self._path = path
        for each in self.kept.values():
            each.value = None

    def load_lines(self, path: str) -> list[str]:
        return ["import numpy as np", f"rescued = np.load({path!r})", *self._lines]

    def put_back(self) -> bool:
        if not self._has_sound_weights():
            return False
        for key, each in self.kept.items():
            each.put(self._healed_step(key))
        return True


def _storable(value: Any) -> Any:
    """NumPy has no bfloat16 of its own to load."""
    array = np.asarray(value)
    return array if array.dtype.kind in "biufc" and array.dtype.isbuiltin != 2 else array.astype("float32")


def instances_of(kind: type) -> list[Any]:
    """Only for a rescue file. `isinstance` would wake lazy modules."""
    return [each for each in gc.get_objects() if kind in type(each).__mro__]


def owners(wanted: Iterable[Hashable], candidates: Iterable[tuple[Any, Iterable[Hashable]]]) -> list[Any]:
    """The fewest objects that hold what is `wanted`. Of equals, the one that holds most else, then the first."""
    left, holdings, found = set(wanted), [(each, set(keys)) for each, keys in candidates], []
    while holdings:
        best, keys = max(holdings, key=lambda each: (len(each[1] & left), len(each[1])))
        if not keys & left:
            break
        found.append(best)
        left -= keys
    return found


def script_names() -> Mapping[int, str]:
    """The script's global names, by the ids of their objects."""
    held = list(vars(sys.modules.get("__main__", sys)).items())
    return {id(value): name for name, value in reversed(held) if not name.startswith("_")}


def numbered(word: str, number: int) -> str:
    return f"{word}{number + 1}" if number else word
