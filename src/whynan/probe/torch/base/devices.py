"""What differs from one accelerator to another. Anything unknown is reached through `torch.<device type>`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch

from ...core.base import machine
from . import compat, internals

CPU = torch.device("cpu")
AFTER_AN_ASSERTION = (
    "A check inside a kernel failed, and after that nothing can be read from the device, so the last step was not "
    "checked. A NaN can trip such a check, as in binary_cross_entropy. On the CPU, whynan can explain that NaN."
)


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def available() -> list[str]:
    """The accelerators, or else the CPU."""
    for kind in (*compat.built_for(), "cuda", "xpu"):
        backend = getattr(torch, kind, None)
        if backend is not None and backend.is_available():
            return [f"{kind}:{index}" for index in range(backend.device_count())]
    return ["mps"] if torch.backends.mps.is_available() else ["cpu"]


def has_asserted(error: BaseException | None) -> bool:
    """CUDA raises this at whichever call comes next, and at every later one."""
    return isinstance(error, RuntimeError) and "device-side assert triggered" in str(error)


def synchronize(device: torch.device) -> None:
    if device.type == "mps":
        torch.mps.synchronize()  # it takes no device
    elif is_accelerator(device) and hasattr(getattr(torch, device.type, None), "synchronize"):
        getattr(torch, device.type).synchronize(device)


@functools.lru_cache(maxsize=None)
def has_float64(device: torch.device) -> bool:
    """Apple's MPS refuses to make such a tensor, and some of Intel's cards to compute with one."""
    if not is_accelerator(device) or device.type == "cuda":
        return True
    try:
        with internals.no_modes():
            torch.ones(1, dtype=torch.float64, device=device).neg()
    except (TypeError, RuntimeError):
        return False
    return True


def rounding_of(dtype: torch.dtype, device: torch.device) -> float:
    """cuDNN computes float32 with TF32's 10 bits by default, and other libraries when asked to."""
    may_use_tf32 = dtype is torch.float32 and device.type in ("cuda", "xpu")
    return 2.0**-10 if may_use_tf32 else float(torch.finfo(dtype).eps)


def describe_stack(devices: Iterable[torch.device]) -> dict[str, Any]:
    accelerators = sorted(filter(is_accelerator, set(devices)), key=str)
    versions: dict[str, object] = {"torch": torch.__version__}
    if any(device.type == "cuda" for device in accelerators):
        versions.update(cuda=torch.version.cuda, hip=torch.version.hip)
        with contextlib.suppress(RuntimeError):  # raised when the library that loaded is not the one built against
            versions["cudnn"] = torch.backends.cudnn.version()
    return machine.describe_stack(versions, [_describe_card(device) for device in accelerators])


def _describe_card(device: torch.device) -> dict[str, Any]:
    ask = getattr(getattr(torch, device.type, None), "get_device_properties", None)
    properties = ask(device) if ask else None
    name = str(getattr(properties, "name", device.type))
    return machine.describe_card(str(device), name, getattr(properties, "uuid", None))


def free_bytes(device: torch.device) -> int | None:
    """None for the CPU, and for a device that does not say. Memory shared with the host counts by half."""
    if not is_accelerator(device):
        return None
    backend: Any = getattr(torch, device.type, None)
    if hasattr(backend, "empty_cache"):
        backend.empty_cache()
    if hasattr(backend, "recommended_max_memory"):
        return int(backend.recommended_max_memory()) // 2
    properties = backend.get_device_properties(device) if hasattr(backend, "get_device_properties") else None
    try:
        free = backend.mem_get_info(device.index)[0]
    except (AttributeError, RuntimeError):
        free = getattr(properties, "total_memory", 0) // 2
    return (free // 2 if getattr(properties, "is_integrated", False) else free) or None
