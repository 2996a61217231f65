"""The software and the cards of a run, kept apart so that two machines can be compared on either."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
from typing import Any

# Settings that choose kernels, or change how they round.
_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "CUDA_LAUNCH_BLOCKING", "HSA_OVERRIDE_GFX_VERSION",
              "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_ENABLE_MPS_FALLBACK", "TF_XLA_FLAGS",
              "TF_ENABLE_ONEDNN_OPTS", "TF_CUDNN_USE_AUTOTUNE", "XLA_FLAGS")  # fmt: skip


def describe_stack(versions: dict[str, object], cards: list[dict[str, Any]]) -> dict[str, Any]:
    software = {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        **{name: str(version) for name, version in versions.items() if version},
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
    if any(card["device"].startswith("cuda") for card in cards):
        with contextlib.suppress(OSError), open("/sys/module/nvidia/version") as file:
            software["driver"] = file.read().strip()
    return {"software": software, "devices": cards}


def describe_card(device: str, name: str, uuid: object = None) -> dict[str, Any]:
    slot = hashlib.sha256(f"{platform.node()} {device}".encode()).hexdigest()[:12]
    return {
        "device": device,
        "name": name,
        "uuid": str(uuid) if uuid else None,
        # Tells one card from another where there is no UUID, without naming the host.
        "identity": str(uuid) if uuid else slot,
    }
