"""The PyTorch engine of `whynan burn`: which devices, and which checks on them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, Callable

import torch

from ...core.base.errors import NotRun
from ...core.burn.schedule import Burn, Check
from ..base import devices
from . import collectives, compute, memory

_DTYPES = ("float32", "float16", "bfloat16", "float64")


def burn(asked: list[str], seconds: float, publish: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    names, rank = asked or devices.available(), collectives.local_rank()
    if rank is None:
        return _burn(list(dict.fromkeys(map(_device_named, names))), [], seconds, publish)
    own = _device_named(names[rank % len(names)])
    with collectives.checks_with_other_ranks(own) as checks:
        return _burn([own], checks, seconds, publish)


def _burn(
    places: list[torch.device], first: list[Check], seconds: float, publish: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    checks = [*first, *(check for device in places for check in _checks_on(device))]
    for pair in itertools.permutations(places, 2):
        checks.append(Check("link", "copy", tuple(map(str, pair)), partial(memory.copy, *pair)))
    environment = devices.describe_stack(places)
    for device in environment["devices"]:
        device["is_cpu"] = False
    if devices.CPU in places:
        environment["devices"].append({"device": "cpu", "name": "CPU", "uuid": None, "is_cpu": True})
    return Burn(checks, environment, publish).run(seconds)


def _checks_on(device: torch.device) -> Iterator[Check]:
    here = (str(device),)
    for pinned in (False, True) if device.type == "cuda" else (False,):
        host = "pinned host memory" if pinned else "the host"
        yield Check("link", f"copy from {host}", here, partial(memory.copy, devices.CPU, device, pinned))
        yield Check("link", f"copy to {host}", here, partial(memory.copy, device, devices.CPU, pinned))
    yield Check("memory", "memory patterns", here, partial(memory.patterns, device))
    for name, dtype in itertools.product(compute.PROBLEMS, _DTYPES):
        yield Check("compute", name, here, partial(compute.known_answer, name, device, dtype), dtype)
    # The ordinary cores, and the tensor cores.
    for dtype in _DTYPES[:2]:
        yield Check("load", "sustained matmul", here, partial(compute.load, device, dtype), dtype)


def _device_named(name: str) -> torch.device:
    try:
        device = torch.zeros(1).to(name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise NotRun(f"There is no device {name} here ({str(error).splitlines()[0][:200]}).") from None
    if device.type == "meta":
        raise NotRun("The meta device holds no values.")
    return device
