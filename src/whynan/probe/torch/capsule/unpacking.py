"""Run a capsule's program. The core has checked its structure; what needs PyTorch to check is checked here."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from ...core.capsule import archive
from ...core.capsule.archive import CapsuleError
from ..base import compat, devices, internals
from ..record.calls import size_in_bytes
from ..replay import intercept
from ..replay.isolated_op import IsolatedOp
from .allowed_ops import is_listed


def op_named(name: str) -> Any:
    try:
        func = operator.attrgetter(name)(torch.ops)
    except (AttributeError, RuntimeError):
        raise CapsuleError(f"uses {name}, which this PyTorch does not have") from None
    if not isinstance(func, internals.Op) or not is_listed(func):
        raise CapsuleError(f"uses {name}, which is not among the ops that a capsule may run")
    return func


class Unpacker:
    def __init__(self, program: dict[str, Any], arrays: dict[str, bytes], device: torch.device) -> None:
        self._program, self._arrays, self._device = program, arrays, device
        self._funcs = [op_named(op["name"]) for op in program["ops"]]
        self._memories: dict[int, Tensor] = {}

    def first_op(self) -> IsolatedOp:
        if not self._funcs:
            raise CapsuleError("holds an empty program")
        return self._isolated(0)

    def run(self) -> list[Tensor]:
        """Returns the loss and the gradients."""
        ops, last_use = self._program["ops"], {}
        for index, op in enumerate((*ops, {"args": self._program["checked"], "kwargs": {}, "results": []})):
            for view in archive.views_in([op["args"], list(op["kwargs"].values()), op["results"]]):
                last_use[view["memory"]] = index
        for index, op in enumerate(ops):
            isolated = self._isolated(index)
            with torch.no_grad():
                results = compat.tree_leaves(isolated.func(*isolated.args, **isolated.kwargs))
            # Another device may lay a result out differently, and later views assume the recorded layout.
            for result, view in zip(results, op["results"]):
                if view is not None and isinstance(result, Tensor) and list(result.shape) == view["shape"]:
                    self._decode(view).copy_(result)
            self._memories = {number: kept for number, kept in self._memories.items() if last_use[number] > index}
        return [self._decode(view) for view in self._program["checked"]]

    def _isolated(self, index: int) -> IsolatedOp:
        op = self._program["ops"][index]
        kwargs = {name: self._decode(value) for name, value in op["kwargs"].items()}
        isolated = IsolatedOp(self._funcs[index], tuple(self._decode(op["args"])), kwargs)
        _check_before_running(isolated)
        return isolated

    def _decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "memory" in value:
            return self._memory(value["memory"]).as_strided(value["shape"], value["strides"], value["offset"])
        if "device" in value:
            return devices.CPU if value["device"] == "host" else self._device
        return float(value["number"]) if "number" in value else getattr(torch, value["constant"])

    def _memory(self, number: int) -> Tensor:
        if number not in self._memories:
            memory = self._program["memories"][number]
            dtype = getattr(torch, memory["dtype"])
            if sum(map(size_in_bytes, self._memories.values())) > archive.MOST_LIVE_BYTES:
                raise CapsuleError(f"needs more than {archive.MOST_LIVE_BYTES >> 30} GB at once")
            if memory["array"] is not None and memory["size"]:
                flat = torch.frombuffer(bytearray(self._arrays[memory["array"]]), dtype=dtype)
            else:
                flat = torch.zeros(memory["size"], dtype=dtype)
            self._memories[number] = flat if memory["on_host"] else flat.to(self._device)
        return self._memories[number]


def _check_before_running(isolated: IsolatedOp) -> None:
    if isolated.name == "max_pool2d_with_indices_backward":  # its kernel trusts the indices
        named = internals.named_arguments(isolated.func, isolated.args, isolated.kwargs)
        indices, plane = named["indices"], named["self"].shape[-2:].numel()
        if indices.numel() and not 0 <= int(indices.min()) <= int(indices.max()) < plane:
            raise CapsuleError("has pooling indices that reach outside their tensor")
    meta = torch.device("meta")
    shapes_only = isolated.mapped(
        lambda v: v.to(meta) if isinstance(v, Tensor) else meta if isinstance(v, torch.device) else v
    )
    try:
        results = intercept.tensors_of(shapes_only.func(*shapes_only.args, **shapes_only.kwargs))
    except Exception:  # the result's size depends on values, or the real kernel will refuse too
        return
    if any(size_in_bytes(result) > archive.MOST_TENSOR_BYTES for result in results):
        raise CapsuleError(f"would make a tensor larger than {archive.MOST_TENSOR_BYTES >> 30} GB")
