"""What differs from one accelerator to another. Anything unknown is reached through `torch.<device type>`."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
from collections.abc import Iterable
from typing import Any

import torch

CPU = torch.device("cpu")
# Settings that choose kernels, or change how they round.
_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "CUDA_LAUNCH_BLOCKING", "HSA_OVERRIDE_GFX_VERSION",
              "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_ENABLE_MPS_FALLBACK")  # fmt: skip


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def synchronize(device: torch.device) -> None:
    if device.type == "mps":
        torch.mps.synchronize()  # it takes no device
    elif is_accelerator(device) and hasattr(getattr(torch, device.type, None), "synchronize"):
        getattr(torch, device.type).synchronize(device)


def rounding_of(dtype: torch.dtype, device: torch.device) -> float:
    """cuDNN computes float32 with TF32's 10 bits by default, and other libraries when asked to."""
    may_use_tf32 = dtype is torch.float32 and device.type in ("cuda", "xpu")
    return 2.0**-10 if may_use_tf32 else float(torch.finfo(dtype).eps)


def describe_stack(devices: Iterable[torch.device]) -> dict[str, Any]:
    """Software apart from cards, so that two machines can be compared on either."""
    accelerators = sorted(filter(is_accelerator, set(devices)), key=str)
    software = {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "torch": str(torch.__version__),
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
    if any(device.type == "cuda" for device in accelerators):
        versions = {"cuda": torch.version.cuda, "hip": torch.version.hip, "driver": _nvidia_driver()}
        with contextlib.suppress(RuntimeError):  # raised when the library that loaded is not the one built against
            versions["cudnn"] = torch.backends.cudnn.version()
        software.update({name: str(version) for name, version in versions.items() if version})
    return {"software": software, "devices": [_describe_card(device) for device in accelerators]}


def _nvidia_driver() -> str | None:
    with contextlib.suppress(OSError), open("/sys/module/nvidia/version") as file:
        return file.read().strip()
    return None


def _describe_card(device: torch.device) -> dict[str, Any]:
    ask = getattr(getattr(torch, device.type, None), "get_device_properties", None)
    properties = ask(device) if ask else None
    uuid = getattr(properties, "uuid", None)
    slot = hashlib.sha256(f"{platform.node()} {device}".encode()).hexdigest()[:12]
    return {
        "device": str(device),
        "name": str(getattr(properties, "name", device.type)),
        "uuid": uuid and str(uuid),
        # Tells one card from another where there is no UUID, without naming the host.
        "identity": str(uuid) if uuid else slot,
    }
