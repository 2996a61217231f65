"""Other ways to compute an op: another kernel of the device, or the CPU."""

from __future__ import annotations

import contextlib
import operator
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....core.base.errors import NotRun
from ....core.replay.changes import OnCpu, OtherKernel
from ....core.replay.results import Switch
from ....core.trace.graph import Op
from ...base import compat, devices, internals
from ...replay import host_ops, intercept
from ...replay.intervention import Intervention, Running
from ...replay.isolated_op import on_cpu
from ...replay.random_draws import Draws


@contextlib.contextmanager
def _set(path: str, value: Any) -> Iterator[None]:
    owner_path, _, name = path.rpartition(".")
    owner = operator.attrgetter(owner_path)(torch.backends)
    before, was_medium = getattr(owner, name), _products_are_medium()
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
        if was_medium and name == "allow_tf32":  # for products, True means "high"
            torch.set_float32_matmul_precision("medium")


def _products_are_medium() -> bool:
    with contextlib.suppress(RuntimeError):  # as in `_is`
        return torch.get_float32_matmul_precision() == "medium"
    return False


def _setting(path: str, value: Any) -> Switch:
    return Switch(f"torch.backends.{path} = {value!r}", partial(_set, path, value))


def _is(path: str, value: Any) -> bool:
    try:
        return bool(operator.attrgetter(path)(torch.backends) == value)
    except (AttributeError, RuntimeError):  # the old TF32 flags refuse to be read once the new ones have been set
        return False


def _products_without_tf32() -> Switch | None:
    """The old flag sets the new one too. Setting the new one alone would make reading the old one raise."""
    if _is("cuda.matmul.allow_tf32", True):
        return _setting("cuda.matmul.allow_tf32", False)
    return _ieee("cuda.matmul.fp32_precision")


def _cudnn_without_tf32(family: str) -> Switch | None:
    """The old flag only makes each family inherit its precision, which may be TF32 again."""
    if _is("cudnn.allow_tf32", True) and not _is("cudnn.fp32_precision", "tf32"):
        return _setting("cudnn.allow_tf32", False)
    return _ieee(f"cudnn.{family}.fp32_precision")


def _ieee(path: str) -> Switch | None:
    return _setting(path, "ieee") if _is(path, "tf32") else None


def switches_for(op: Op) -> dict[str, Switch]:
    """Those that can change this op's kernel, the smallest change first."""
    on_cuda, name = op.device.startswith("cuda"), op.name
    dtype = next((value.dtype for value in op.inputs if "float" in value.dtype), "")
    found: dict[str, Switch | None] = {}
    if name.startswith("scaled_dot_product_attention"):
        for label, switch in compat.attention_switches().items():
            if label not in op.kernel and (on_cuda or label == "math"):
                found[f"{label}_attention"] = switch
    elif on_cuda and name in host_ops.PRODUCTS:
        if dtype == "float32":
            found["tf32_off"] = _products_without_tf32()
        short = {"float16": "fp16", "bfloat16": "bf16"}.get(dtype)
        if dtype == "float16" and _is("cuda.matmul.allow_fp16_accumulation", True):
            found["fp16_accumulation_off"] = _setting("cuda.matmul.allow_fp16_accumulation", False)
        if _is(flag := f"cuda.matmul.allow_{short}_reduced_precision_reduction", True):
            found["reduced_precision_off"] = _setting(flag, False)
    elif on_cuda and name.startswith(("convolution", "cudnn_", "miopen_")):
        if dtype == "float32":
            found["tf32_off"] = _cudnn_without_tf32("rnn" if "rnn" in name else "conv")
        if _is("cudnn.benchmark", True):
            found["cudnn_benchmark_off"] = _setting("cudnn.benchmark", False)
        if _is("cudnn.enabled", True):  # this flag governs MIOpen on ROCm too
            found["cudnn_off"] = _setting("cudnn.enabled", False)
    elif op.device == "cpu" and name.startswith(("convolution", "mkldnn_")) and _is("mkldnn.enabled", True):
        found["mkldnn_off"] = _setting("mkldnn.enabled", False)
    return {label: switch for label, switch in found.items() if switch is not None}


class Switched(Intervention):
    prepares_batch = True

    def __init__(self, change: OtherKernel, draws: Draws) -> None:
        self._switch = switches_for(change.op)[change.name]
        self.op_hooks = [draws.reuse()]

    def begin(self, run: Running) -> None:
        super().begin(run)
        run.undo.enter_context(self._switch.apply())


class PinnedToCpu(Intervention):
    """Tensors stay on the device, and each chosen op is computed on copies of them."""

    prepares_batch = True

    def __init__(self, change: OnCpu, deadline: float) -> None:
        self._change, self._deadline = change, deadline
        self.op_hooks = [self.compute_on_cpu]
        self.left_on_device: dict[str, None] = {}

    def _is_chosen(self, func: Any, inputs: list[Tensor]) -> bool:
        faulty = self._change.op
        if faulty is None:
            return True
        shapes = {tuple(tensor.shape) for tensor in inputs}
        return str(func) == faulty.kernel and (
            self._change.every_shape or all(v.shape in shapes for v in faulty.inputs)
        )

    def compute_on_cpu(self, proceed: intercept.Run, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = intercept.tensors_of((args, kwargs))
        device = next((tensor.device for tensor in inputs if devices.is_accelerator(tensor.device)), None)
        # Random ops stay, to draw the same numbers. So do views and transfers, which compute nothing.
        stays = intercept.only_reshapes(func) or intercept.draws_random(func, args, kwargs) or kwargs.get("device")
        if device is None or stays or intercept.name_of(func) == "copy" or not self._is_chosen(func, inputs):
            return proceed(func, args, kwargs)
        if time.monotonic() + host_ops.seconds_for(func, args, kwargs) > self._deadline:
            raise NotRun("it would take the CPU too long")
        try:
            return on_cpu_and_back(func, args, kwargs)
        except (RuntimeError, NotImplementedError):
            self.left_on_device[intercept.name_of(func)] = None
            return proceed(func, args, kwargs)


def on_cpu_and_back(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    device = next(filter(devices.is_accelerator, (tensor.device for tensor in intercept.tensors_of((args, kwargs)))))
    host_args, host_kwargs = internals.tree_map(on_cpu, (args, kwargs))
    result = host_ops.compute(func, host_args, host_kwargs)
    written = zip(intercept.written_by(func, host_args, host_kwargs), intercept.written_by(func, args, kwargs))
    targets = {id(host): _take(target, host) for host, target in written}

    def back(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return targets[id(value)] if id(value) in targets else value.to(device)

    return internals.tree_map(back, result)


def _take(target: Tensor, host: Tensor) -> Tensor:
    return (target if target.shape == host.shape else target.resize_(host.shape)).copy_(host)
