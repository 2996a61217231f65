"""Read norms off the device with one synchronisation."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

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


def read(scalars: Sequence[Tensor], tensors: Sequence[Tensor]) -> tuple[list[float], list[float]]:
    """The value of each scalar and the norm of each tensor. A norm is finite exactly when its tensor is."""
    with compat.no_autograd(), compat.no_autocast():
        numbers = _read_alike(scalars, tensors) or _read_mixed(scalars, tensors)
        values, norms = numbers[: len(scalars)], numbers[len(scalars) :]
        if not sum(norms) < math.inf:
            norms = [norm if math.isfinite(norm) else _careful_norm(t) for norm, t in zip(norms, tensors)]
    return values, norms


def _read_alike(scalars: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[float] | None:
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
    return list(torch.stack((*scalars, *compat.norms_of(tensors, _ACCUMULATE_IN.get(dtype)))).tolist())


def _read_mixed(scalars: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[float]:
    groups: dict[tuple[torch.device, torch.dtype], tuple[list[int], list[Tensor]]] = {}
    pending: dict[torch.device, tuple[list[int], list[Tensor]]] = {}
    numbers = [0.0] * (len(scalars) + len(tensors))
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
    for places, results in pending.values():
        for index, number in zip(places, torch.stack(results).tolist()):
            numbers[index] = number.real
    return numbers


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
