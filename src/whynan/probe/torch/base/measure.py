"""Read norms off the device with one synchronisation."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from itertools import islice
from typing import Any, List, Optional, Tuple

import torch
from torch import Tensor

from . import compat, internals

_ACCUMULATE_IN = {torch.float16: torch.float32, torch.bfloat16: torch.float32}
_REAL = frozenset({*_ACCUMULATE_IN, torch.float32, torch.float64})
_MEASURABLE = _REAL | {torch.complex64, torch.complex128}
# Above the usual masks, such as -1e9.
GARBAGE_FROM = 1e12
_LARGE = 1 << 18
_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_Part = Tuple[Optional[List[int]], Tensor]
_KIND = operator.attrgetter("dtype", "layout", "device", "is_nested")


def floats_of(tensor: Tensor) -> Tensor | None:
    """The plain values of a tensor that can hold NaN."""
    if tensor.dtype not in _MEASURABLE:
        return None
    values = internals.dense_part(tensor)
    return values if values is not None and values.numel() else None


def is_finite(tensor: Tensor) -> bool:
    values = floats_of(tensor)
    if values is None:
        return True
    if values.numel() > _LARGE and not values.is_complex():  # `isfinite` would make several tensors of its size
        return all(map(math.isfinite, compat.bounds_of(values.detach())))
    return bool(torch.isfinite(values.detach()).all())


def has_nan(tensor: Tensor) -> bool:
    values = floats_of(tensor)
    return values is not None and bool(torch.isnan(values.detach()).any())


def is_same(repeated: Tensor, recorded: Tensor) -> bool:
    if repeated.shape != recorded.shape or repeated.dtype != recorded.dtype or repeated.layout is not torch.strided:
        return False
    return bool(torch.isclose(repeated.detach(), recorded, rtol=1e-3, atol=1e-6, equal_nan=True).all())


def looks_unwritten(weight: Tensor) -> bool:
    """Leftover bytes, read as floats, span every order of magnitude. A large constant does not."""
    values = floats_of(weight)
    if values is None or values.is_complex():
        return False
    low, high = compat.bounds_of(values.detach())
    return GARBAGE_FROM <= max(high, -low) < math.inf and low < 1 and high > -1


class Measurement:
    """The value of each scalar and the norm of each tensor, computed on their devices and not yet read."""

    __slots__ = ("_count", "_tensors", "numbers", "parts")

    def __init__(self, scalars: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        self._count, self._tensors = len(scalars), tensors
        self.numbers = [0.0] * (len(scalars) + len(tensors))
        with compat.no_autograd(), compat.no_autocast():
            alike = _stack_alike(scalars, tensors)
            # Each is a vector, with the places of its numbers unless it has them all.
            self.parts: list[_Part] = _stack_mixed(scalars, tensors) if alike is None else [(None, alike)]

    def take(self, places: list[int] | None, numbers: list[Any]) -> None:
        if places is None:
            self.numbers = numbers
        for place, number in zip(places or (), numbers):
            self.numbers[place] = number.real

    def result(self) -> tuple[list[float], list[float]]:
        """A norm is finite exactly when its tensor is."""
        while self.parts:
            places, vector = self.parts.pop()
            self.take(places, vector.tolist())
        values, norms = self.numbers[: self._count], self.numbers[self._count :]
        if not sum(norms) < math.inf:
            with compat.no_autograd(), compat.no_autocast():
                norms = [_careful_norm(t) if norm == math.inf else norm for norm, t in zip(norms, self._tensors)]
        return values, norms


def fetch(measurements: Sequence[Measurement]) -> None:
    """With one synchronisation for each device."""
    by_device: dict[torch.device, list[tuple[Measurement, _Part]]] = {}
    for each in measurements:
        for part in each.parts:
            by_device.setdefault(part[1].device, []).append((each, part))
        each.parts = []
    for found in by_device.values():
        with compat.no_autocast():
            numbers = iter(torch.cat([vector for _, (_, vector) in found]).tolist())
        for each, (places, vector) in found:
            each.take(places, [number.real for number in islice(numbers, len(vector))])


def read(scalars: Sequence[Tensor], tensors: Sequence[Tensor]) -> tuple[list[float], list[float]]:
    return Measurement(scalars, tensors).result()


def _stack_alike(scalars: Sequence[Tensor], tensors: Sequence[Tensor]) -> Tensor | None:
    """The usual case, with no Python for each tensor: all are plain, and of one dtype and device."""
    everything = (*scalars, *tensors)
    kinds = set(map(_KIND, everything)) if tensors and _PLAIN.issuperset(map(type, everything)) else ()
    if len(kinds) != 1 or any(map(Tensor.dim, scalars)):
        return None
    ((dtype, layout, device, is_nested),) = kinds
    if dtype not in _REAL or layout is not torch.strided or is_nested or device.type == "meta":
        return None
    if not all(map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, everything))):  # see `dense_part`
        return None
    return torch.stack((*scalars, *compat.norms_of(tensors, _ACCUMULATE_IN.get(dtype))))


def _stack_mixed(scalars: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[_Part]:
    groups: dict[tuple[torch.device, torch.dtype], tuple[list[int], list[Tensor]]] = {}
    pending: dict[torch.device, tuple[list[int], list[Tensor]]] = {}
    for index, tensor in enumerate((*scalars, *tensors)):
        values = floats_of(tensor)
        if values is None:
            continue
        if index < len(scalars):
            indices, members = pending.setdefault(values.device, ([], []))
            values = values.reshape(()) if values.dim() else values
        else:
            indices, members = groups.setdefault((values.device, values.dtype), ([], []))
        indices.append(index)
        members.append(values)
    for (device, dtype), (indices, members) in groups.items():
        places, results = pending.setdefault(device, ([], []))
        places += indices
        results += compat.norms_of(members, _ACCUMULATE_IN.get(dtype))
    return [(places, torch.stack(results)) for places, results in pending.values()]


def norms_on_device(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For each device and dtype, a vector of the tensors' norms. Nothing is read."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for values in map(floats_of, tensors):
        if values is not None:
            groups.setdefault((values.device, values.dtype), []).append(values)
    with torch.no_grad(), compat.no_autocast():
        return [
            torch.stack(list(compat.norms_of(members, _ACCUMULATE_IN.get(dtype))))
            for (_, dtype), members in groups.items()
        ]


def _careful_norm(tensor: Tensor) -> float:
    """The squares of finite values can overflow."""
    values = floats_of(tensor)
    assert values is not None
    largest = values.abs().max()
    size = float(largest)
    return min(size * float((values / largest).norm()), 1e300) if size and math.isfinite(size) else size


def total(norms: Sequence[float]) -> float:
    return math.hypot(*norms)


def gradient_of(leaf: Tensor) -> Tensor | None:
    """Megatron adds each gradient to `main_grad` during the pass, and clears `grad`."""
    gradient = leaf.grad
    return leaf.__dict__.get("main_grad") if gradient is None else gradient
