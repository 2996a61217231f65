"""Which adapter serves which framework."""

from __future__ import annotations

from .core.adapter import Adapter
from .jax import adapter as jax
from .megengine import adapter as megengine
from .tensorflow import adapter as tensorflow
from .torch import adapter as torch
from .torch1 import adapter as torch1

_BY_FRAMEWORK: dict[str, Adapter] = {"torch": torch, "tensorflow": tensorflow, "megengine": megengine, "jax": jax}


def adapter_for(framework: str, version: str = "") -> Adapter:
    return torch1 if framework == "torch" and version.startswith(("0.", "1.")) else _BY_FRAMEWORK[framework]
