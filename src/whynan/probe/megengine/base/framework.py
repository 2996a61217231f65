"""MegEngine as the shared replay code knows it: its words, its devices and its stack."""

from __future__ import annotations

import re
from typing import Any

import megengine
from megengine import device as devices

from ...core.base import machine
from ...core.base.errors import NotRun
from ...core.replay.templates import CodeTemplates
from ...oplist.base.nodes import CPU, Framework
from . import allowed_ops

_TEMPLATES = CodeTemplates(
    at_least="F.maximum({x}, {low})",
    at_most="F.minimum({x}, {high})",
    between="F.clip({x}, {low}, {high})",
    ridge="({x} + 1e-4 * F.eye({x}.shape[-1]) * F.linspace(1, 2, {x}.shape[-1]))",
    finite_mask="mask = F.maximum(mask, -1e9)  # -1e4 in float16",
    fill_missing="x = np.nan_to_num(x, nan=0.0, posinf=0.0, neginf=0.0)",
    on_cpu='x.to("cpu0")  # each operand of {op}, and move its result back with .to(x.device)',
    modules={"F": "megengine.functional"},
    stable={"softplus": "F.softplus", "log_sigmoid": "F.logsigmoid", "logsumexp": "F.logsumexp"},
    part_in={"float32": 'x.astype("float32")  # each operand, outside amp.autocast'},
    all_in={"float32": "Keep tensors in float32, and leave out amp.autocast."},
    promotes=True,
)


def _describe_stack(names: list[str]) -> dict[str, Any]:
    versions: dict[str, object] = {"megengine": megengine.__version__}
    if any(name.startswith("cuda") for name in names) and hasattr(devices, "get_cuda_version"):
        cuda = devices.get_cuda_version()
        versions.update(cuda=f"{cuda // 1000}.{cuda % 1000 // 10}", cudnn=devices.get_cudnn_version())
    return machine.describe_stack(versions, [machine.describe_card(name, _card_name(name)) for name in names])


def _card_name(name: str) -> str:
    if name.startswith("cuda:") and hasattr(devices, "get_cuda_device_property"):
        return str(devices.get_cuda_device_property(int(name[5:])).name)
    return name


def _choose_device(asked: str | None) -> str:
    cards = devices.get_device_count("gpu")
    if asked is None:
        return "cuda:0" if cards else CPU
    if re.fullmatch(r"cpu\d?", asked):
        return CPU if asked == "cpu0" else asked
    card = re.fullmatch(r"(?:cuda|gpu):?(\d*)", asked)
    if card is None or int(card[1] or 0) >= cards:
        raise NotRun(f"MegEngine has no device {asked} on this machine.")
    return f"cuda:{int(card[1] or 0)}"


MEGENGINE = Framework(
    "megengine", _TEMPLATES, _describe_stack, _choose_device, allowed_ops.unpack, allowed_ops.script_for
)
