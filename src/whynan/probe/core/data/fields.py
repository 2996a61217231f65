"""The parts of a record or a batch. An array is anything with a shape and a dtype, of whichever framework."""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Mapping, MutableMapping
from functools import lru_cache
from typing import Any, Callable, Tuple

Path = Tuple[Any, ...]
_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_DEEPEST, _MOST_PARTS = 5, 4096


def is_array(value: Any) -> bool:
    return hasattr(type(value), "shape") and hasattr(type(value), "dtype")


def fields_of(value: Any) -> dict[Path, Any]:
    """A list of numbers or strings is one field."""
    found: dict[Path, Any] = {}
    unvisited: list[tuple[Path, Any]] = [((), value)]
    for path, part in unvisited:
        parts = _parts_of(part) if len(path) < _DEEPEST and len(unvisited) < _MOST_PARTS else None
        if parts is None:
            found[path] = part
        else:
            unvisited += [((*path, key), each) for key, each in parts]
    return found


def _parts_of(value: Any) -> Any:
    kind = type(value)
    if kind in _SCALARS or is_array(value):
        return None
    if isinstance(value, (list, tuple)):
        is_flat = value and type(value[0]) in _SCALARS and type(value[0]) is type(value[-1])
        return None if is_flat and (kind is list or len(value) > 3) else enumerate(value[:_MOST_PARTS])
    if isinstance(value, Mapping):
        return value.items()
    return vars(value).items() if kind.__dictoffset__ and not callable(value) else None


def arrays_in(batch: Any) -> list[Any]:
    return list(filter(is_array, fields_of(batch).values()))


def label_of(path: Path) -> str:
    return (
        ".".join(map(str, path))
        if path and not isinstance(path[0], int)
        else "item" + "".join(f"[{key!r}]" for key in path)
    )


def mapped(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy with each field changed."""
    parts = _parts_of(value) if len(path) < _DEEPEST else None
    if parts is None:
        return change(path, value)
    new = {key: mapped(part, change, (*path, key)) for key, part in parts}
    if isinstance(value, (list, tuple)):
        return type(value)(*new.values()) if hasattr(value, "_fields") else type(value)(new.values())
    duplicate = copy.copy(value)
    if isinstance(value, MutableMapping) or not isinstance(value, Mapping):
        (duplicate if isinstance(value, Mapping) else vars(duplicate)).update(new)
    return duplicate


def own_copy(field: Any) -> Any:
    """Of a view, without the memory around it."""
    if is_array(field):
        return field.clone() if hasattr(field, "clone") else field.copy()
    return list(field) if type(field) is list else field


@lru_cache(maxsize=None)
def _is_float(dtype: Any) -> bool:
    return "float" in str(dtype)


def is_finite(field: Any) -> bool:
    if is_array(field):
        # A sum is quicker, but may overflow by itself.
        return not _is_float(field.dtype) or math.isfinite(field.sum()) or bool((abs(field) < math.inf).all())
    numbers = field if isinstance(field, (list, tuple)) else (field,)
    return all(math.isfinite(each) for each in numbers if type(each) is float)


def nonfinite_in(record: Any) -> frozenset[str]:
    return frozenset(label_of(path) for path, field in fields_of(record).items() if not is_finite(field))


def magnitudes_in(record: Any) -> dict[str, float]:
    return {
        label_of(path): float(abs(field).max()) if is_array(field) else abs(field)
        for path, field in fields_of(record).items()
        if type(field) is float or (is_array(field) and _is_float(field.dtype) and all(field.shape))
    }


def numbers_of(field: Any) -> list[float] | None:
    """Flattened. None for what is not numbers."""
    values = field.reshape(-1).tolist() if is_array(field) else field if isinstance(field, (list, tuple)) else [field]
    return list(values) if all(type(each) in (int, float, bool) for each in values[:1]) else None


def digest_of(record: Any) -> str:
    digest = hashlib.sha256()
    for field in fields_of(record).values():
        if is_array(field):
            flat = field.reshape(-1)
            field = tuple(field.shape), flat[:: max(1, len(flat) // 4096)].tolist()
        elif type(field) not in _SCALARS and not isinstance(field, (list, tuple)):
            continue
        digest.update(repr(field).encode())
    return digest.hexdigest()[:12]
