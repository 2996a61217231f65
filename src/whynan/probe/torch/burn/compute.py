"""Burn checks with known answers, which the CPU works out in float64. Every input is exact in every dtype used."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ...core.burn.schedule import Mismatch, Setup
from ..base import devices
from ..base.mismatches import mismatch_of
from .memory import is_large, mismatch_on_device

_TERMS = 256
# The largest factors for which a sum of 256 products is exact in any order, even if it is kept in the dtype itself.
# Those of float32 fit the 8 bits that the coarsest tensor cores keep of it.
_EXACT_FACTORS = {"bfloat16": (1, 1), "float16": (4, 2), "float32": (127, 127), "float64": (2**20, 2**20)}
# The other ops round, in an order of the kernel's choosing. They may be off by this many roundings of their largest
# value, and by no less than a share of it that leaves room for Winograd and FFT kernels, and fast exponentials.
_ROUNDINGS = 16
_LEAST_TOLERANCE = {"float32": 1e-3, "float64": 1e-7}
_LOAD_PERIOD = 128


def _whole_numbers(shape: tuple[int, ...], largest: int, seed: int) -> Tensor:
    return torch.randint(-largest, largest + 1, shape, generator=torch.Generator().manual_seed(seed)).double()


def _with_gradients(output: Tensor, upstream: Tensor, *inputs: Tensor) -> list[Tensor]:
    return [output.detach(), *torch.autograd.grad(output, inputs, upstream)]


def _matmul(left: Tensor, right: Tensor) -> list[Tensor]:
    """In the three layouts of a linear layer's forward and backward pass."""
    left, right = left.detach(), right.detach()
    return [left @ right, left @ right.t().contiguous().t(), left.t().contiguous().t() @ right]


def _convolution(images: Tensor, upstream: Tensor, weight: Tensor) -> list[Tensor]:
    return _with_gradients(functional.conv2d(images, weight, padding=1), upstream, images, weight)


def _layer_norm(images: Tensor, upstream: Tensor, weight: Tensor) -> list[Tensor]:
    rows = images.reshape(-1, len(weight))
    output = functional.layer_norm(rows, weight.shape, weight.detach(), weight.detach())
    return _with_gradients(output, upstream.reshape(rows.shape), images)


def _batch_norm(images: Tensor, upstream: Tensor, weight: Tensor) -> list[Tensor]:
    output = functional.batch_norm(images, None, None, weight.detach(), weight.detach(), training=True)
    return _with_gradients(output, upstream, images)


def _attention(query: Tensor, key: Tensor, value: Tensor, upstream: Tensor) -> list[Tensor]:
    output = functional.scaled_dot_product_attention(query, key, value)
    return _with_gradients(output, upstream, query, key, value)


PROBLEMS: dict[str, Callable[..., list[Tensor]]] = {
    "matmul": _matmul,
    "convolution": _convolution,
    "layer norm": _layer_norm,
    "batch norm": _batch_norm,
    "attention": _attention,
}


@lru_cache(maxsize=None)
def _solved(name: str, large: bool, factors: tuple[int, int] | None) -> tuple[list[Tensor], list[Tensor]]:
    if factors is not None:
        side = 2048 if large else 64
        inputs = [_whole_numbers((side, _TERMS), factors[0], 0), _whole_numbers((_TERMS, side), factors[1], 1)]
    else:
        images = (16, 64, 48, 48) if large else (2, 16, 12, 12)
        shapes: list[tuple[int, ...]] = [images, images, images[1:2]]
        if name == "convolution":
            shapes[2] = (images[1], images[1], 3, 3)
        elif name == "attention":
            shapes = [(4, 8, 512, 64) if large else (1, 2, 32, 16)] * 4
        inputs = [_whole_numbers(shape, 12, seed) / 8 for seed, shape in enumerate(shapes)]
    return inputs, PROBLEMS[name](*(tensor.clone().requires_grad_() for tensor in inputs))


def known_answer(name: str, device: torch.device, dtype: str) -> Setup:
    factors = _EXACT_FACTORS[dtype] if name == "matmul" else None
    inputs, answers = _solved(name, is_large(device), factors)
    placed = [tensor.to(getattr(torch, dtype)).to(device).detach().requires_grad_() for tensor in inputs]
    rounding = devices.rounding_of(placed[0].dtype, device)
    share = 0.0 if factors else max(_ROUNDINGS * rounding, _LEAST_TOLERANCE.get(dtype, 0.0))

    def attempt() -> Mismatch | None:
        pairs = zip(PROBLEMS[name](*placed), answers)
        found = (mismatch_of(got, answer, share * float(answer.abs().max())) for got, answer in pairs)
        return next(filter(None, found), None)

    return Setup("x".join(map(str, inputs[0].shape)), attempt)


def load(device: torch.device, dtype: str) -> Setup:
    """The factors repeat a few rows and columns, so the answer is cheap to know, however large the product."""
    side = 6144 if is_large(device) else 256
    repeats = side // _LOAD_PERIOD
    # Sums of signs stay far below 2048, where float16 stops being exact: that is 39 standard deviations away.
    largest = 31 if dtype == "float32" else 1
    rows, columns = _whole_numbers((_LOAD_PERIOD, side), largest, 0), _whole_numbers((side, _LOAD_PERIOD), largest, 1)
    rows, columns, block = (each.to(getattr(torch, dtype)).to(device) for each in (rows, columns, rows @ columns))
    left, right, expected = rows.repeat(repeats, 1), columns.repeat(1, repeats), block.repeat(repeats, repeats)
    product = torch.empty_like(expected)

    def attempt() -> Mismatch | None:
        return mismatch_on_device(torch.mm(left, right, out=product.fill_(math.nan)), expected)

    return Setup(f"{side}x{side}", attempt)
