"""Take arguments apart at the time of a call, and put them together again for a replay."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Iterator
from enum import Enum
from types import FunctionType
from typing import Any, Callable

import torch
from torch import Tensor, nn

ATOMS = frozenset({int, float, bool, str, type(None), slice, type(...), torch.dtype, torch.device, torch.Size})
_DEEPEST = 7
_MOST_OBJECTS = 256
_LONG_LIST = 64


class Placeholder:
    """Stands for a tensor in a template."""

    __slots__ = ()


_WEIGHTLESS = (Placeholder, nn.Module, weakref.ref, type, FunctionType, Enum, int, float, complex, str, range,
               torch.memory_format, torch.layout, torch.Generator)  # fmt: skip


class _Instance:
    """An object's fields as they were. A key-value cache, for one, is changed by the call it is passed to."""

    __slots__ = ("fields", "items", "kind")

    def __init__(self, kind: type, fields: Any, items: Any) -> None:
        self.kind, self.fields, self.items = kind, fields, items


def capture(
    value: Any, stand_in: Callable[[Tensor], Placeholder], depth: int = _DEEPEST, objects_left: list[int] | None = None
) -> Any:
    """A template of `value` that holds no tensor itself."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if not depth:
        return stand_in(value) if issubclass(kind, Tensor) else value
    objects_left = objects_left or [_MOST_OBJECTS]
    if kind is tuple or kind is list:
        if len(value) > _LONG_LIST and (type(value[0]) in ATOMS or _seems_plain(value, depth - 1)):
            return value
        parts = []
        for part in value:
            if type(part) is Tensor:
                part = stand_in(part)
            elif type(part) not in ATOMS:
                part = capture(part, stand_in, depth - 1, objects_left)
            parts.append(part)
        return kind(parts)
    if kind is dict:
        if ATOMS.issuperset(map(type, value.values())):
            return value.copy()
        return {key: capture(part, stand_in, depth - 1, objects_left) for key, part in value.items()}
    if issubclass(kind, Tensor):
        return stand_in(value)
    if issubclass(kind, nn.Module) or not objects_left[0] or not (issubclass(kind, (tuple, dict)) or _is_record(value)):
        return value
    objects_left[0] -= 1
    items = dict(dict.items(value)) if issubclass(kind, dict) else list(value) if issubclass(kind, tuple) else None
    fields = getattr(value, "__dict__", {})
    return _Instance(kind, *(capture(part, stand_in, depth, objects_left) for part in (fields, items)))


def _seems_plain(items: Any, depth: int) -> bool:
    """Going through thousands of rows or annotations would take longer than the call. Three stand for them all."""
    samples = items[0], items[len(items) // 2], items[-1]
    found: list[Any] = []
    for sample in samples:
        if type(sample) not in (list, tuple, dict) or not sample:
            return False
        capture(sample, found.append, depth)  # type: ignore[arg-type]
    return not found


def _is_record(value: Any) -> bool:
    """Its `__dict__` is all that it is, so a copy can be made without running any of its code."""
    kind: Any = type(value)
    return (
        kind.__new__ is object.__new__
        and not issubclass(kind, torch.optim.Optimizer)
        and not hasattr(kind, "__del__")
        and not getattr(kind, "__slots__", ())
        and bool(kind.__dictoffset__)
        and bool(value.__dict__)
    )


def rebuild(template: Any, fill: Callable[[Any], Tensor], depth: int = 3 * _DEEPEST) -> Any:
    kind = type(template)
    if issubclass(kind, Placeholder):
        return fill(template)
    if not depth:
        return template
    if kind is tuple or kind is list:
        return kind([rebuild(item, fill, depth - 1) for item in template])
    if kind is dict:
        return {key: rebuild(item, fill, depth - 1) for key, item in template.items()}
    if kind is not _Instance:
        return template
    kind, items = template.kind, rebuild(template.items, fill, depth - 1)
    instance: Any
    if issubclass(kind, tuple):
        instance = tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)
    elif issubclass(kind, dict):
        instance = kind.__new__(kind)
        for key, item in items.items():
            (OrderedDict if issubclass(kind, OrderedDict) else dict).__setitem__(instance, key, item)
    else:
        instance = object.__new__(kind)
    if template.fields:
        vars(instance).update(rebuild(template.fields, fill, depth - 1))
    return instance


def strangers_in(template: Any, depth: int = 3 * _DEEPEST) -> Iterator[Any]:
    """What a template holds as it is, and may be large: arrays, long lists, and objects that could not be copied."""
    kind = type(template)
    if kind is _Instance:
        yield from strangers_in((template.fields, template.items), depth)
    elif depth and kind in (tuple, list, dict) and len(template) <= _LONG_LIST:
        for part in template.values() if kind is dict else template:
            if type(part) not in ATOMS:
                yield from strangers_in(part, depth - 1)
    elif not issubclass(kind, _WEIGHTLESS):
        yield template


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found: list[Any] = []
    capture(value, found.append)  # type: ignore[arg-type]
    return found
