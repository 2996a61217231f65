"""One op with its own copy of its inputs, to run again here, on the CPU, or in a wider dtype."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor

from ...core.base.errors import NotRun
from ...core.replay import op_checks
from ...core.replay.results import OpCheck
from ...core.trace.graph import Op
from ...core.trace.origin import ALLOCATIONS
from ..base import compat, devices, internals, measure
from ..record.calls import size_in_bytes
from . import host_ops, intercept

_POISON_RUNS = 8
_MOVES_NO_NUMBERS = ("resize", "set", "record_stream", "local_scalar_dense", "pin_memory")


def is_repeatable(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    name = intercept.name_of(func)
    if (
        name in ALLOCATIONS
        or name.startswith(("resize", "amp_"))
        or name in _MOVES_NO_NUMBERS
        or "c10d" in func.namespace
    ):
        return False
    plain = all(internals.storage_of(tensor) is not None for tensor in intercept.tensors_of((args, kwargs)))
    return plain and not intercept.draws_random(func, args, kwargs)


def exact_copy(tensor: Tensor) -> Tensor:
    """With the same strides, gaps and overlaps: some kernels are wrong only on such inputs."""
    if not tensor.numel() or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().clone()
    span = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
    return tensor.detach().as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def on_cpu(value: Any) -> Any:
    if isinstance(value, torch.device):
        return devices.CPU
    return value.detach().to(devices.CPU, copy=True) if isinstance(value, Tensor) else value


@dataclass(frozen=True)
class Reference:
    """What an op's outputs should be, and how far rounding may take each from that."""

    outputs: list[Tensor | None]
    tolerances: list[float]

    @property
    def is_finite(self) -> bool:
        return all(output is None or measure.is_finite(output) for output in self.outputs)

    def objection_to(self, outputs: list[Tensor | None]) -> str | None:
        for output, expected, tolerance in zip(outputs, self.outputs, self.tolerances):
            if output is None or expected is None or output.shape != expected.shape or not expected.numel():
                continue
            defined = expected.isfinite()
            actual, expected = _as_real(output.detach().cpu())[defined], expected[defined]
            if not expected.numel():
                continue
            size, largest = float(expected.abs().max()), torch.finfo(output.dtype).max
            not_finite, error = int((~actual.isfinite()).sum()), float((actual - expected).abs().max())
            if objection := op_checks.objection(not_finite, output.numel(), error, size, tolerance, largest):
                return objection
        return None


class IsolatedOp:
    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Takes the arguments as its own: the caller copies any that may change."""
        self.func, self.args, self.kwargs = func, args, kwargs
        self.name = intercept.name_of(func)
        # The result that made it a suspect.
        self.seen: list[Tensor | None] = []

    @property
    def inputs(self) -> list[Tensor]:
        return intercept.tensors_of((self.args, self.kwargs))

    @property
    def device(self) -> torch.device:
        named = [leaf for leaf in compat.tree_leaves(self.kwargs) if isinstance(leaf, torch.device)]
        return next(filter(devices.is_accelerator, (*named, *(tensor.device for tensor in self.inputs))), devices.CPU)

    @property
    def size(self) -> int:
        return sum(map(size_in_bytes, self.inputs))

    def mapped(self, change: Callable[[Any], Any]) -> IsolatedOp:
        return IsolatedOp(self.func, *internals.tree_map(change, (self.args, self.kwargs)))

    def copy(self) -> IsolatedOp:
        return self.mapped(lambda value: exact_copy(value) if isinstance(value, Tensor) else value)

    def kept_with(self, outputs: list[Tensor | None]) -> IsolatedOp:
        """A copy that outlives the replay, with the result that made it a suspect."""
        kept = self.copy()
        kept.seen = [None if output is None else output.detach().clone() for output in outputs]
        return kept

    def run_on_cpu(self) -> list[Tensor | None]:
        host = self.mapped(on_cpu)
        if not devices.is_accelerator(self.device):
            return host.run()
        with torch.no_grad(), compat.no_autocast():
            return host.outputs_in(host_ops.compute(host.func, host.args, host.kwargs))

    def run(self) -> list[Tensor | None]:
        fresh = self.copy() if intercept.written_by(self.func, self.args, self.kwargs) else self
        devices.synchronize(self.device)
        with torch.no_grad(), compat.no_autocast():
            result = host_ops.call_or_refuse(self.func, fresh.args, fresh.kwargs)
        devices.synchronize(self.device)
        return fresh.outputs_in(result)

    def outputs_in(self, result: Any) -> list[Tensor | None]:
        """Those that all devices agree on. A forward op's further outputs are scratch space for its derivative."""
        outputs = compat.tree_leaves(result)
        if result is None or outputs == []:
            outputs = intercept.written_by(self.func, self.args, self.kwargs)
        elif not (self.name.endswith("backward") or self.name.startswith("foreach")):
            outputs = outputs[:1]
        return [out if isinstance(out, Tensor) and measure.floats_of(out) is not None else None for out in outputs]

    def reference(self) -> Reference:
        """From the CPU. The tolerance is measured: by the CPU's own error, and by shaking the inputs' last bits."""
        host = self.mapped(on_cpu)
        wide = host.mapped(_widened)
        try:
            exact = [None if output is None else _as_real(output) for output in wide.run()]
        except (RuntimeError, NotImplementedError):
            wide = host
            exact = [None if output is None else _as_real(output) for output in _or_not_run(host)]
        narrow = exact
        with contextlib.suppress(RuntimeError, NotImplementedError):  # the CPU lacks some 16-bit kernels
            narrow = self.run_on_cpu()
        dtypes = [
            tensor.dtype for tensor in (*self.inputs, *narrow) if tensor is not None and tensor.is_floating_point()
        ]
        rounding = max((devices.rounding_of(dtype, self.device) for dtype in dtypes), default=2.0**-23)
        shaken = exact
        with contextlib.suppress(RuntimeError):
            shaken = wide.mapped(_Shaker(rounding)).run()
        expected: list[Tensor | None] = []
        tolerances = []
        for right, same_dtype, other in zip(exact, narrow, shaken):
            if (
                right is None
                or same_dtype is None
                or other is None
                or not right.shape == same_dtype.shape == other.shape
            ):
                expected.append(None)
                tolerances.append(0.0)
                continue
            # What overflows the real dtype on the CPU too is not the device's doing.
            right = right.masked_fill(~same_dtype.isfinite(), math.nan)
            expected.append(right)
            tolerances.append(self._tolerance(right, same_dtype, other, rounding))
        return Reference(expected, tolerances)

    def _tolerance(self, right: Tensor, same_dtype: Tensor, shaken: Tensor, rounding: float) -> float:
        terms = max((tensor.numel() for tensor in self.inputs), default=1) / max(right.numel(), 1)
        noise = _largest(_as_real(same_dtype) - right) + _largest(_as_real(shaken) - right)
        return op_checks.tolerance(
            self.name, _largest(right), noise, terms, rounding, torch.finfo(same_dtype.dtype).tiny
        )

    def op_check(self, op: Op, deadline: float, keep_trying: int = 2) -> OpCheck:
        reference = None
        with contextlib.suppress(NotRun):
            reference = self.reference()

        def objection_to(outputs: list[Tensor | None]) -> str | None:
            if reference is not None:
                return reference.objection_to(outputs)
            return None if all(out is None or measure.is_finite(out) for out in outputs) else "not finite"

        try:
            objections = op_checks.objections(
                objection_to(self.seen), lambda: objection_to(self.run()), deadline, keep_trying
            )
        except RuntimeError as error:
            raise NotRun(f"{self.name} raised when run alone: {str(error).splitlines()[0][:150]}") from None
        broken = [objection for objection in objections if objection]
        if not broken and not all(out is None or measure.is_finite(out) for out in self.seen):
            # It is as bad as the CPU's result, or so near the edge that rounding decides.
            return OpCheck(op, len(objections), len(objections), cpu_sound=False)
        stale = self._follows_freed_memory(objection_to) if 0 < len(broken) < len(objections) else None
        cpu_sound = None if reference is None else True
        return OpCheck(op, len(objections), len(broken), cpu_sound, next(iter(broken), ""), stale)

    def _follows_freed_memory(self, objection_to: Callable[[list[Tensor | None]], str | None]) -> bool | None:
        """An allocator hands freed blocks out again, so fill some with NaN or with 0 just before the op."""
        sizes = [tensor.numel() for tensor in (*self.seen, *self.inputs) if tensor is not None]
        dtype = next(output.dtype for output in self.seen if output is not None)
        broken = {}
        try:
            for filler in (math.nan, 0.0):
                broken[filler == 0] = 0
                for _ in range(_POISON_RUNS):
                    blocks = [torch.full((size,), filler, dtype=dtype, device=self.device) for size in sizes * 4]
                    del blocks
                    broken[filler == 0] += bool(objection_to(self.run()))
        except RuntimeError:
            return None
        return broken[False] >= _POISON_RUNS - 2 and not broken[True]


def _or_not_run(host: IsolatedOp) -> list[Tensor | None]:
    try:
        return host.run()
    except (RuntimeError, NotImplementedError):
        raise NotRun(f"{host.name} has no kernel for the CPU") from None


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float64 if value.is_floating_point else value
    if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
        return value.to(torch.complex128 if value.is_complex() else torch.float64)
    return value


def _as_real(tensor: Tensor) -> Tensor:
    return tensor.abs().double() if tensor.is_complex() else tensor.double()


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0


class _Shaker:
    def __init__(self, rounding: float) -> None:
        self._rounding = rounding
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        shake = torch.rand(value.shape, generator=self._generator, dtype=value.dtype, device=devices.CPU)
        return value * (1 + self._rounding * (2 * shake - 1))
