"""The ops that a capsule may run, to and from JSON. They only compute: none reads a file, loads code or talks."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from ...core.capsule.archive import ITEM_BYTES, MOST_TENSOR_BYTES, CapsuleError
from ...oplist.base.nodes import Node
from . import references
from .kernels import PLACED_OPS, Derivative, Kernel

LISTED = frozenset({
    *references.MOVES, *references.FORMULAS, "Argmax", "Argmin", "Argsort", "TopK", "SVD", "Resize", "Remap",
    "WarpPerspective", "WarpAffine", "Convolution3D", "Convolution3DBackwardData", "InstanceNorm", "LRN", "Diag",
})  # fmt: skip
_OWN_SETTINGS = ("op", "autocast", "wanted", "seeded")

_SCRIPT = """\
import megengine as mge
from megengine.autodiff import GradManager
from megengine.core._imperative_rt.core2 import apply
from megengine.core.ops import builtin


def run(device, inputs):
    device = "cpu0" if device == "cpu" else device.replace("cuda:", "gpu")
    tensors = [mge.tensor(each.copy(), device=device) for each in inputs]
{body}
"""


def pack(runnable: Kernel | Derivative) -> dict[str, Any] | None:
    kernel = runnable if isinstance(runnable, Kernel) else runnable.kernel
    if not kernel.is_builtin or kernel.type_name not in LISTED:
        return None
    packed = {**kernel.settings, "op": kernel.type_name, "autocast": kernel.autocast}
    if isinstance(runnable, Derivative):
        packed.update(wanted=runnable.wanted, seeded=runnable.seeded)
    try:
        return dict(json.loads(json.dumps(packed, allow_nan=False)))
    except (TypeError, ValueError):
        return None


def unpack(name: str, packed: dict[str, Any], device: str) -> Node:
    kernel = _kernel_of(packed)
    try:
        runnable = Derivative(kernel, packed["wanted"], packed["seeded"]) if "wanted" in packed else kernel
        is_that_op = runnable.name == name
    except KeyError:
        is_that_op = False
    if not is_that_op:
        raise CapsuleError(f"has settings that are not those of {name}")

    def compute(inputs: list[Any], place: str, swaps: Mapping[str, str]) -> list[Any]:
        if kernel.type_name in ("Broadcast", "Resize") and math.prod(map(int, inputs[1].flat)) > MOST_TENSOR_BYTES // 4:
            raise CapsuleError(f"makes a tensor larger than {MOST_TENSOR_BYTES >> 30} GB")
        return runnable(inputs, place, swaps)

    return Node(name, name, kernel.kind, compute, device=device)


def _kernel_of(packed: dict[str, Any]) -> Kernel:
    type_name = packed.get("op")
    if not isinstance(type_name, str) or type_name not in LISTED:
        raise CapsuleError(f"names {str(type_name)[:60]!r}, which is not among the ops that a capsule may run")
    settings = {name: value for name, value in packed.items() if name not in _OWN_SETTINGS}
    if settings.get("dtype") not in (None, *ITEM_BYTES):
        raise CapsuleError("has an op with an unknown dtype")
    if "items" in settings and isinstance(settings["items"], list):
        settings["items"] = [tuple(item) if isinstance(item, list) else item for item in settings["items"]]
    return Kernel(type_name, settings, packed.get("autocast") is True)


def script_for(name: str, packed: dict[str, Any]) -> str:
    kernel, seeded = _kernel_of(packed), packed.get("seeded", [])
    arguments = [f"{key}={value!r}" for key, value in kernel.settings.items() if value is not None]
    arguments += ["comp_node=tensors[0].device"] * (kernel.type_name in PLACED_OPS)
    call = f"apply(builtin.{kernel.type_name}({', '.join(arguments)}), *tensors)"
    if kernel.type_name == "Where":
        call = '[mge.functional.where(tensors[0].astype("bool"), *tensors[1:])]'
    result = -1 if kernel.type_name == "BatchNorm" else 0
    lines = ["mge.amp.enabled = True"] * kernel.autocast
    if not seeded:
        lines.append(f"return {call}[{result}].numpy()")
    else:
        lines += [
            f"tensors, seeds = tensors[:-{len(seeded)}], tensors[-{len(seeded)}:]",
            f"wanted = [tensors[at] for at in {packed['wanted']}]",
            "with GradManager().attach(wanted) as manager:",
            f"    outputs = {call}",
            f"    manager.backward([outputs[at] for at in {[at or result for at in seeded]}], seeds)",
            "return np.concatenate([each.grad.numpy().ravel() for each in wanted])",
        ]
    return _SCRIPT.format(body="\n".join(f"    {line}" for line in lines))
