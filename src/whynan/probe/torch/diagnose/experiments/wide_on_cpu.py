"""The whole step in float64, for a device that has none: each tensor goes to the CPU as it is used."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...base import cpu_calls, devices, internals
from ...base.arguments import tensors_in
from ...base.op_traits import writes_in_place
from .precision import LowMemory, Precision


class PrecisionOnCpu(Precision):
    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.cpu() if devices.is_accelerator(tensor.device) else tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "function")
        if name in cpu_calls.MOVES:
            return self._convert(args[0])
        args, kwargs = cpu_calls.arguments_for(name, args, kwargs)
        if kwargs.get("dtype") is not None and internals.default_device() and not tensors_in((args, kwargs)):
            kwargs["device"] = devices.CPU  # a factory, which would take the script's default device
        if kwargs.get("generator") is not None and devices.is_accelerator(kwargs["generator"].device):
            kwargs["generator"] = None  # the recorded numbers replace those drawn
        written = args[0] if args and writes_in_place(name, kwargs) else None
        if isinstance(written, Tensor) and devices.is_accelerator(written.device):
            # Such as a cache on a module's attribute. It must stay the same tensor, so its operands go to it.
            self._before_write(written, (args[1:], kwargs))
            rest, kwargs = internals.tree_map(partial(_beside, written), (args[1:], kwargs))
            return func(written, *rest, **kwargs)
        return super().__torch_function__(func, types, args, kwargs)


class LowMemoryOnCpu(PrecisionOnCpu, LowMemory):
    pass


def _beside(written: Tensor, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.dtype in (torch.float64, torch.complex128):
        value = value.to(written.dtype)
    return value.to(written.device)
