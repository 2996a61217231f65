"""Devices by whynan's names: "cpu", "cpu:1", "cuda:0"."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import tensorflow as tf

from ...core.base import machine
from ...core.base.errors import NotRun
from ...oplist.base.nodes import CPU


@lru_cache(maxsize=None)
def name_of(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    kind, index = (spec.device_type or "").lower(), spec.device_index or 0
    if not kind:
        return "" if device else default()
    return CPU if (kind, index) == ("cpu", 0) else f"{'cuda' if kind == 'gpu' and _has_cuda() else kind}:{index}"


def spec_of(name: str) -> str:
    kind, _, index = name.partition(":")
    return f"/device:{'GPU' if kind == 'cuda' else kind.upper()}:{index or 0}"


def default() -> str:
    return name_of("/device:GPU:0") if tf.config.list_logical_devices("GPU") else CPU


def choose(asked: str | None) -> str:
    present = [name_of(device.name) for device in tf.config.list_logical_devices()]
    wanted = [name for name in present if asked and spec_of(name) == spec_of(asked.lower())]
    if asked and not wanted:
        raise NotRun(f"There is no device {asked} here; TensorFlow has {', '.join(present)}.")
    return wanted[0] if wanted else default()


def _has_cuda() -> bool:
    return bool(tf.test.is_built_with_cuda())


def describe_stack(devices: list[str]) -> dict[str, Any]:
    versions: dict[str, object] = {"tensorflow": tf.__version__}
    if any(device.startswith("cuda") for device in devices):
        build = tf.sysconfig.get_build_info()
        versions.update(cuda=_dotted(build.get("cuda_version")), cudnn=_dotted(build.get("cudnn_version")))
    return machine.describe_stack(versions, [machine.describe_card(device, _model_of(device)) for device in devices])


def _dotted(version: object) -> str | None:
    """Windows builds give a DLL's suffix: "64_101" for CUDA 10.1, "64_7" for cuDNN 7."""
    _, is_suffix, digits = str(version).partition("64_")
    if not version or not is_suffix:
        return str(version) if version else None
    return f"{digits[:-1]}.{digits[-1]}" if len(digits) == 3 else digits


def _model_of(device: str) -> str:
    kind, _, index = device.partition(":")
    cards = tf.config.get_visible_devices("GPU") if kind in ("cuda", "gpu") else []
    # One card may be split into several logical devices.
    card = cards[min(int(index), len(cards) - 1)] if cards else None
    return str(tf.config.experimental.get_device_details(card).get("device_name", kind)) if card else kind
