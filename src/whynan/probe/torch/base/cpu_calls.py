"""Make a call that names an accelerator name the CPU."""

from __future__ import annotations

import re
from typing import Any

import torch

from . import devices

# Methods that have nothing to do for a tensor which is to stay on the CPU.
MOVES = ("cuda", "xpu", "mtia", "pin_memory")
_DEVICE_NAME = re.compile(r"[a-z_]+(:\d+)?")


def arguments_for(name: str, args: Any, kwargs: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    kwargs = dict(kwargs or {})
    if kwargs.get("device") is not None:
        kwargs["device"] = _redirected(kwargs["device"])
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    if name in ("to", "_parse_to") and len(args) > (place := int(name == "to")):
        args = (*args[:place], _redirected(args[place]), *args[place + 1 :])
    return args, kwargs


def _redirected(value: Any) -> Any:
    if isinstance(value, torch.device):
        return devices.CPU if devices.is_accelerator(value) else value
    is_name = isinstance(value, str) and _DEVICE_NAME.fullmatch(value) and value != "meta"
    return devices.CPU if is_name or type(value) is int else value
