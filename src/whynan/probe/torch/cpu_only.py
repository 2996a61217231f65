"""For `whynan compare`: keep a script on the CPU, even one that names its accelerator outright."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .base import devices, internals

_MOVES = ("cuda", "xpu", "mtia", "pin_memory")
_DEVICE_NAME = re.compile(r"[a-z_]+(:\d+)?")
# With the devices hidden these would raise, and on the CPU there is nothing for them to do.
_IDLE = ("set_device", "synchronize", "reset_peak_memory_stats")


class _CpuOnly(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in _MOVES:
            return args[0]
        if kwargs.get("device") is not None:
            kwargs["device"] = _redirected(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if name in ("to", "_parse_to") and len(args) > (place := int(name == "to")):
            args = (*args[:place], _redirected(args[place]), *args[place + 1 :])
        return func(*args, **kwargs)


def _redirected(value: Any) -> Any:
    if isinstance(value, torch.device):
        return devices.CPU if devices.is_accelerator(value) else value
    is_name = isinstance(value, str) and _DEVICE_NAME.fullmatch(value) and value != "meta"
    return devices.CPU if is_name or type(value) is int else value


def install() -> None:
    internals.insert_mode(_CpuOnly())
    xpu = [torch.xpu] if hasattr(torch, "xpu") else []
    for backend in (torch.cuda, *xpu):
        for name in _IDLE:
            setattr(backend, name, lambda *args, **kwargs: None)
    for backend in (torch.backends.mps, torch.mps, *xpu):  # no environment variable hides these
        backend.is_available = lambda: False  # type: ignore[attr-defined]
    restore = torch.serialization.default_restore_location
    torch.serialization.default_restore_location = lambda storage, location: restore(storage, "cpu")
