"""MegEngine has no float64, so the wider reference for an op and its derivative is NumPy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Callable, List

import numpy as np

from ...core.base.errors import NotRun
from ...oplist.base.arrays import is_float
from . import layers
from .elementwise import MODES
from .layers import Result, Settings, summed_to

# The op itself, on the CPU.
Native = Callable[[List[Any]], List[Any]]

# They only move elements about.
MOVES = (
    "Reshape", "Dimshuffle", "AddAxis", "RemoveAxis", "Broadcast", "Concat", "Stack", "Split", "Copy", "Identity",
    "Subtensor", "SetSubtensor", "IndexingMultiAxisVec", "IndexingSetMultiAxisVec", "IndexingOneHot",
    "IndexingSetOneHot", "CondTake", "Padding",
)  # fmt: skip


@dataclass
class Evaluated:
    name: str
    inputs: list[Any]
    outputs: list[Any]
    # From the outputs' gradients, by their index, to those of the leading operands.
    pull_back: Callable[[dict[int, Any]], list[Any]]

    def gradients(self, seeds: dict[int, Any], wanted: list[int]) -> list[Any]:
        with _or_no_reference(f"the derivative of {self.name}"):
            found = self.pull_back(seeds)
            return [np.asarray(found[at], np.float64).reshape(self.inputs[at].shape) for at in wanted]


def evaluate(type_name: str, settings: Settings, inputs: list[Any], native: Native) -> Evaluated:
    name = settings["mode"] if type_name.startswith("Elemwise") else type_name
    with _or_no_reference(name):
        if type_name in MOVES and not settings.get("padding_val"):
            return _moved(name, inputs, native)
        outputs, gradients = FORMULAS[type_name](settings, *inputs)
        return Evaluated(name, inputs, [np.asarray(each) for each in outputs], lambda seeds: gradients(seeds[0]))


@contextlib.contextmanager
def _or_no_reference(name: str) -> Iterator[None]:
    """An op may have modes, layouts and further operands that its formula here does not know."""
    try:
        yield
    except (LookupError, TypeError, ValueError):
        raise NotRun(f"{name} has no float64 reference") from None


def _moved(name: str, inputs: list[Any], native: Native) -> Evaluated:
    """The real op moves each element's position in its place. Position 0 is the zero that padding adds."""
    starts = np.cumsum([1, *(each.size * is_float(each) for each in inputs)])
    elements = np.concatenate([np.zeros(1), *(each.ravel() for each in inputs if is_float(each))])
    positions = [
        np.arange(start, start + each.size, dtype=np.int32).reshape(each.shape) if is_float(each) else each
        for start, each in zip(starts, inputs)
    ]
    moved = native(positions)
    # CondTake's second output holds indices.
    sources = moved[:1] if name == "CondTake" else moved

    def pull_back(seeds: dict[int, Any]) -> list[Any]:
        total: Any = sum(np.bincount(sources[at].ravel(), g.ravel(), len(elements)) for at, g in seeds.items())
        return [total[start:end] for start, end in zip(starts, starts[1:])]

    return Evaluated(name, inputs, [*(np.asarray(elements[at]) for at in sources), *moved[len(sources) :]], pull_back)


def _elementwise(settings: Settings, *operands: Any) -> Result:
    formula, *derivatives = MODES[settings["mode"]]
    assert formula is not None
    numbers = [each.astype(np.float64) for each in operands]
    y = np.asarray(formula(*numbers)).astype(_wide(settings.get("dtype", "float64")))

    def gradients(g: Any) -> list[Any]:
        found = [np.zeros(y.shape) if each is None else each(g.reshape(y.shape), *numbers) for each in derivatives]
        return [summed_to(np.broadcast_to(each, y.shape), operand.shape) for each, operand in zip(found, operands)]

    return [y], gradients


def _reduce(settings: Settings, x: Any) -> Result:
    axis, mode = settings["axis"] if settings["axis"] < x.ndim else None, settings["mode"]
    x = x.astype(np.float64)
    if mode in ("MAX", "MIN", "PRODUCT"):
        y = {"MAX": x.max, "MIN": x.min, "PRODUCT": x.prod}[mode](axis, keepdims=True)
    else:
        count = np.float64(x.size if axis is None else x.shape[axis])
        y = {"SUM": x, "MEAN": x, "SUM_SQR": x * x}[mode].sum(axis, keepdims=True) / (count if mode == "MEAN" else 1)

    def gradients(g: Any) -> list[Any]:
        g = np.broadcast_to(g.reshape(np.shape(y)), x.shape)
        if mode in ("MAX", "MIN"):
            return [np.where(x == y, g, 0)]
        return [
            g * y / x if mode == "PRODUCT" else g / count if mode == "MEAN" else 2 * g * x if mode == "SUM_SQR" else g
        ]

    return [y if axis is not None and settings.get("keepdim", True) else np.squeeze(y, axis)], gradients


def _cumsum(settings: Settings, x: Any) -> Result:
    def running(values: Any, reverse: bool) -> Any:
        axis = settings["axis"]
        total = np.flip(np.flip(values, axis).cumsum(axis), axis) if reverse else values.cumsum(axis)
        return total - values if settings["exclusive"] else total

    return [running(x, settings["reverse"])], lambda g: [running(g, not settings["reverse"])]


def _where(settings: Settings, mask: Any, x: Any, y: Any) -> Result:
    picks = mask > 0
    return [np.where(picks, x, y)], lambda g: [
        np.zeros(mask.shape),
        summed_to(np.where(picks, g, 0), x.shape),
        summed_to(np.where(picks, 0, g), y.shape),
    ]


def _convert(settings: Settings, x: Any) -> Result:
    return [x.astype(_wide(settings["dtype"]))], lambda g: [g]


def _dot(settings: Settings, x: Any, y: Any) -> Result:
    return [x @ y], lambda g: [g * y, g * x]


def _wide(dtype: str) -> str:
    return "float64" if "float" in dtype else dtype


FORMULAS: dict[str, Callable[..., Result]] = {
    "Elemwise": _elementwise,
    "ElemwiseMultiType": _elementwise,
    "TypeCvt": _convert,
    "Where": _where,
    "Reduce": _reduce,
    "Cumsum": _cumsum,
    "Dot": _dot,
    "MatrixMul": layers.matmul,
    "BatchedMatrixMul": layers.matmul,
    "MatrixInverse": layers.inverse,
    "Softmax": layers.softmax,
    "Convolution": layers.convolution,
    "ConvolutionBackwardData": layers.transposed_convolution,
    "Pooling": layers.pooling,
    "AdaptivePooling": layers.adaptive_pooling,
    "BatchNorm": layers.batch_norm,
    "LayerNorm": layers.layer_norm,
    "GroupNorm": layers.group_norm,
}
