"""Devices by whynan's names: "cpu", "cpu:1", "cuda:0"."""

from __future__ import annotations

import sys
from typing import Any

import jax

from ...core.base import machine
from ...core.base.errors import NotRun
from ...oplist.base.nodes import CPU


def name_of(device: Any) -> str:
    kind = "cuda" if device.platform == "gpu" and "cuda" in str(device).lower() else device.platform
    return CPU if (kind, device.id) == ("cpu", 0) else f"{kind}:{device.id}"


def _present() -> dict[str, Any]:
    found = {name_of(device): device for device in jax.local_devices()}
    try:
        return {**found, **{name_of(device): device for device in jax.local_devices(backend="cpu")}}
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        return found


def named(name: str) -> Any:
    present = _present()
    device = present.get(name) or present.get(f"{name}:0")
    if device is None:
        raise NotRun(f"There is no device {name} here; JAX has {', '.join(present)}.")
    return device


def free_memory() -> int:
    """On all the accelerators together. The CPU does not say."""
    known = [stats for device in jax.local_devices() if "bytes_limit" in (stats := device.memory_stats() or {})]
    return sum(stats["bytes_limit"] - stats["peak_bytes_in_use"] for stats in known) if known else sys.maxsize


def choose(asked: str | None) -> str:
    return name_of(named(asked) if asked else jax.local_devices()[0])


def describe_stack(devices: list[str]) -> dict[str, Any]:
    cards = [machine.describe_card(name, str(named(name).device_kind)) for name in devices]
    return machine.describe_stack({"jax": jax.__version__}, cards)
