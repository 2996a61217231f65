"""Run one op, or its derivative, from NumPy arrays to NumPy arrays."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from megengine import Tensor
from megengine import functional as F
from megengine.autodiff import GradManager

from ...core.base.errors import NotRun
from ...oplist.base.nodes import CPU
from . import internals, inversion, layers, references

_KINDS = {
    "TRUE_DIV": "div", "FLOOR_DIV": "floor_divide", "MOD": "remainder", "MAX": "maximum", "MIN": "minimum",
    "LOG_SUM_EXP": "logsumexp", "MatrixInverse": "linalg_inv", "SVD": "linalg_svd", "BatchNorm": "batch_norm",
    "MatrixMul": "mm", "BatchedMatrixMul": "bmm", "LayerNorm": "layer_norm", "GroupNorm": "group_norm",
    "Reduce_MEAN": "mean", "Reduce_SUM": "sum", "Reduce_MAX": "amax", "Reduce_MIN": "amin", "Reduce_PRODUCT": "prod",
}  # fmt: skip
_ONE_RESULT = ("LayerNorm", "GroupNorm", "InstanceNorm", "GeneralNorm")
PLACED_OPS = ("Concat", "Stack", "Copy", "Borrow", "Fill", "FillLike", "Eye", "Linspace")
# They choose among algorithms, and the live op keeps them.
_NOT_SETTINGS = ("comp_node", "strategy", "workspace_limit")


@dataclass(frozen=True, eq=False)
class Kernel:
    type_name: str
    settings: dict[str, Any]
    autocast: bool = False
    # The script's own op or `Function`. A capsule has only the settings.
    live: Any = None

    @classmethod
    def of(cls, op: Any, autocast: bool) -> Kernel:
        if isinstance(op, internals.Function):
            return cls("Where", {}) if internals.is_where(op) else cls(type(op).__name__, {}, autocast, op)
        settings = {name: value for name, value in internals.settings_of(op).items() if name not in _NOT_SETTINGS}
        return cls(type(op).__name__, settings, autocast, op)

    @property
    def is_builtin(self) -> bool:
        return not isinstance(self.live, internals.Function)

    @property
    def name(self) -> str:
        if self.type_name.startswith("Elemwise"):
            return str(self.settings["mode"])
        return f"Reduce_{self.settings['mode']}" if self.type_name == "Reduce" else self.type_name

    @property
    def kind(self) -> str:
        return _KINDS.get(self.name, self.name.lower()) if self.is_builtin else "function"

    @property
    def has_erratic_weight_gradient(self) -> bool:
        """On 1.13 it is garbage in a few runs of a hundred, on a sound CPU. That would pass for a bad device."""
        return self.type_name == "BatchNorm" and self.settings.get("fwd_mode") == "INFERENCE"

    def kept_outputs(self, arity: int) -> list[int] | None:
        """The result comes first, and scratch space for the derivative is left out. None keeps them all."""
        if self.is_builtin and self.type_name == "BatchNorm":
            return [-1, 0, 1] if arity == 5 and self.settings["fwd_mode"] == "TRAINING" else [-1]
        return [0] if self.is_builtin and self.type_name in _ONE_RESULT else None

    def __call__(self, inputs: list[Any], device: str, swaps: Mapping[str, str]) -> list[Any]:
        if "float64" in swaps.values():
            return self.reference(inputs).outputs
        if (inverse := self.unsafe_inverse(inputs, device)) is not None:
            return [inverse]
        with _or_not_run(self.name, device):
            return [internals.to_array(each) for each in self.apply(_upload(inputs, device), device, swaps)]

    def unsafe_inverse(self, inputs: list[Any], device: str) -> Any:
        return inversion.stand_in_for_kernel(inputs[0], device) if self.type_name == "MatrixInverse" else None

    def reference(self, inputs: list[Any]) -> references.Evaluated:
        if not self.is_builtin:
            raise NotRun(f"{self.name} has no float64 reference")
        return references.evaluate(self.type_name, self.settings, inputs, lambda positions: self(positions, CPU, {}))

    def apply(self, tensors: list[Any], device: str, swaps: Mapping[str, str]) -> list[Any]:
        with internals.autocasting(self.autocast and not swaps):
            if not self.is_builtin:
                outputs = copy.copy(self.live)(*tensors)
            elif self.type_name == "Where":
                outputs = F.where(tensors[0].astype("bool"), *tensors[1:])
            else:
                outputs = internals.apply(self._op(device, swaps), *tensors)
        outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        return [outputs[index] for index in self.kept_outputs(len(tensors)) or range(len(outputs))]

    def _op(self, device: str, swaps: Mapping[str, str]) -> Any:
        changed: dict[str, Any] = {"comp_node": internals.comp_node(device)} if self.type_name in PLACED_OPS else {}
        if self.settings.get("dtype") in swaps:
            changed["dtype"] = swaps[self.settings["dtype"]]
        if swaps and self.settings.get("compute_mode") == "FLOAT32":  # only float16 kernels have that mode
            changed["compute_mode"] = "DEFAULT"
        if self.live is not None and not changed:
            return self.live
        given = {name: value for name, value in self.settings.items() if value is not None}
        return internals.make_op(self.type_name, {**given, **changed})


@dataclass(frozen=True, eq=False)
class Derivative:
    """No hook sees backward kernels, so this runs the op again under a GradManager of its own.

    It takes the op's operands and then the gradients of its `seeded` outputs, and gives those of the `wanted` operands.
    """

    kernel: Kernel
    wanted: list[int]
    seeded: list[int]

    @property
    def name(self) -> str:
        return f"{self.kernel.name}_backward"

    def __call__(self, inputs: list[Any], device: str, swaps: Mapping[str, str]) -> list[Any]:
        operands, seeds = inputs[: -len(self.seeded)], inputs[-len(self.seeded) :]
        if "float64" in swaps.values():
            gradients = self.kernel.reference(operands).gradients(dict(zip(self.seeded, seeds)), self.wanted)
        elif (inverse := self.kernel.unsafe_inverse(operands, device)) is not None:
            gradients = [layers.inverse_gradient(inverse, seeds[0])]
        else:
            gradients = self.on_device(inputs, device, swaps)
            if self.kernel.has_erratic_weight_gradient and 1 in self.wanted:
                (steady,) = self.kernel.reference(operands).gradients({0: seeds[0]}, [1])
                gradients[self.wanted.index(1)] = steady.astype(operands[1].dtype)
        return [np.zeros_like(operands[at]) if each is None else each for at, each in zip(self.wanted, gradients)]

    def on_device(self, inputs: list[Any], device: str, swaps: Mapping[str, str]) -> list[Any]:
        """None for an operand that the op passes no gradient to."""
        with _or_not_run(self.name, device):
            tensors = _upload(inputs, device)
            operands, seeds = tensors[: -len(self.seeded)], tensors[-len(self.seeded) :]
            wanted = [operands[at] for at in self.wanted]
            with GradManager().attach(wanted) as manager:
                outputs = self.kernel.apply(operands, device, swaps)
                seeded = [outputs[at] for at in self.seeded]
                manager.backward(seeded, [seed.astype(output.dtype) for seed, output in zip(seeds, seeded)])
            return [None if each.grad is None else internals.to_array(each.grad) for each in wanted]


def _upload(arrays: list[Any], device: str) -> list[Any]:
    place = internals.comp_node(device)
    return [Tensor(np.array(array, order="C"), device=place, no_cache=True) for array in arrays]


@contextlib.contextmanager
def _or_not_run(name: str, device: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        reason = next(iter(str(cause).strip().splitlines()), type(cause).__name__)
        raise NotRun(f"{name} could not be run on {device}: {reason[:160]}") from cause
