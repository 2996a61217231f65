"""For `whynan compare`: keep a script on the CPU, even one that names its accelerator outright."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .base import cpu_calls, internals

# With the devices hidden these would raise, and on the CPU there is nothing for them to do.
_IDLE = ("set_device", "synchronize", "reset_peak_memory_stats")


class _CpuOnly(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in cpu_calls.MOVES:
            return args[0]
        args, kwargs = cpu_calls.arguments_for(name, args, kwargs)
        return func(*args, **kwargs)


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
