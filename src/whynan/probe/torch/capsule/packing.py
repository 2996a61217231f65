"""Write kernel calls down as a capsule's program. Tensors become views of numbered memories."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from ...core.capsule import archive
from ...core.capsule.archive import Unpackable
from ..base import compat, devices, internals
from ..base.summaries import dtype_name
from ..replay import intercept
from ..replay.intervention import Intervention, Result
from ..replay.isolated_op import IsolatedOp
from .allowed_ops import is_listed


class Packer:
    def __init__(self, label: str, most_bytes: int, on_accelerator: bool) -> None:
        self.program: dict[str, list[Any]] = {"memories": [], "ops": [], "checked": []}
        self.arrays: dict[str, bytes] = {}
        self._label = label
        self._bytes_left = most_bytes
        self._on_accelerator = on_accelerator
        self._numbers: dict[Any, int] = {}

    def add(self, proceed: intercept.Run, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if intercept.only_reshapes(func):
            return proceed(func, args, kwargs)
        if not is_listed(func) or intercept.draws_random(func, args, kwargs):
            return self._add_as_data(proceed, func, args, kwargs)
        op = {"name": str(func), "args": self.encode(args), "kwargs": {k: self.encode(v) for k, v in kwargs.items()}}
        result = proceed(func, args, kwargs)
        # A result in memory that is already known was written in place.
        op["results"] = [
            self.view(leaf, store=False) if isinstance(leaf, Tensor) and not self._knows(leaf) else None
            for leaf in compat.tree_leaves(result)
        ]
        self._append(op)
        return result

    def _add_as_data(self, proceed: intercept.Run, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What a replay may not run, or would draw differently, is stored as its result when something reads that."""
        result = proceed(func, args, kwargs)
        for tensor in filter(self._knows, intercept.written_by(func, args, kwargs)):
            copy = [self.view(tensor), self.view(tensor.clone())]
            self._append({"name": "aten.copy_.default", "args": copy, "kwargs": {}, "results": [None]})
        return result

    def _append(self, op: dict[str, Any]) -> None:
        if len(self.program["ops"]) >= archive.MOST_OPS:
            raise Unpackable(f"it has more than {archive.MOST_OPS:,} ops")
        self.program["ops"].append(op)

    def _knows(self, tensor: Tensor) -> bool:
        return internals.storage_of(tensor) in self._numbers

    def encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.view(value)
        if isinstance(value, (list, tuple)):
            return [self.encode(item) for item in value]
        if isinstance(value, torch.device):
            return {"device": "host" if self._is_host(value) else "device"}
        if isinstance(value, float) and not math.isfinite(value):
            return {"number": str(value)}
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        name = str(value).rpartition(".")[2]
        if name not in archive.CONSTANTS:
            raise Unpackable(f"an argument is a {type(value).__name__}")
        return {"constant": name}

    def _is_host(self, device: torch.device) -> bool:
        return self._on_accelerator and not devices.is_accelerator(device)

    def view(self, tensor: Tensor, store: bool = True) -> dict[str, Any]:
        key, dtype = internals.storage_of(tensor), dtype_name(tensor.dtype)
        if key is None or dtype not in archive.ITEM_BYTES or tensor.is_conj() or tensor.is_neg():
            raise Unpackable("it has a sparse, quantised, conjugated or subclassed tensor")
        memories = self.program["memories"]
        if key not in self._numbers:
            self._numbers[key] = len(memories)
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            if size * tensor.element_size() > archive.MOST_TENSOR_BYTES:
                raise Unpackable("a tensor is too large")
            array = self._store(tensor.detach().as_strided((size,), (1,), 0)) if store else None
            memories.append({"dtype": dtype, "size": size, "on_host": self._is_host(tensor.device), "array": array})
        if memories[self._numbers[key]]["dtype"] != dtype:
            raise Unpackable("it reads the same memory as two dtypes")
        shape, strides = list(tensor.shape), list(tensor.stride())
        return {"memory": self._numbers[key], "shape": shape, "strides": strides, "offset": tensor.storage_offset()}

    def _store(self, flat: Tensor) -> str:
        size = flat.numel() * flat.element_size()
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise Unpackable("its tensors are too large")
        host = flat.cpu()
        name = f"arrays/{self._label}-{len(self.arrays)}.bin"
        self.arrays[name] = ctypes.string_at(host.data_ptr(), size) if size else b""  # NumPy may not be installed
        return name


def pack_op(isolated: IsolatedOp) -> Packer:
    if not is_listed(isolated.func):
        raise Unpackable(f"{isolated.func} is not among the ops that a capsule may run")
    packer, copy = Packer("op", archive.MOST_OP_BYTES, devices.is_accelerator(isolated.device)), isolated.copy()
    with torch.no_grad(), compat.no_autocast():
        packer.add(intercept.run_op, copy.func, copy.args, copy.kwargs)
    return packer


class StepPacker(Intervention):
    """Without the data code, so that the capsule holds this batch and not the data set."""

    def __init__(self, on_accelerator: bool) -> None:
        self.packer = Packer("step", archive.MOST_STEP_BYTES, on_accelerator)
        self.problem: Unpackable | None = None
        self.op_hooks = [self._add]

    def _add(self, proceed: intercept.Run, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self.packer.add(proceed, func, args, kwargs)
        except Unpackable as problem:
            self.problem = problem
            raise

    def end(self, result: Result) -> None:
        checked = [*result.goal, *(gradient for gradient in result.gradients if gradient is not None)]
        try:
            self.packer.program["checked"] = [self.packer.view(tensor) for tensor in checked]
        except Unpackable as problem:
            self.problem = problem
            raise
