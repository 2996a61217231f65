"""Products, windows and normalisations in NumPy. Each returns its outputs, and a function for its gradients."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable, Dict, List, Tuple

import numpy as np

from ...core.base.errors import NotRun

Settings = Dict[str, Any]
# The second part takes the first output's gradient, and gives those of the leading operands.
Result = Tuple[List[Any], Callable[[Any], List[Any]]]


def summed_to(gradient: Any, shape: tuple[int, ...]) -> Any:
    """The derivative of broadcasting."""
    gradient = np.sum(gradient, axis=tuple(range(np.ndim(gradient) - len(shape))))
    return np.sum(gradient, axis=tuple(axis for axis, length in enumerate(shape) if length == 1), keepdims=True)


def _turned(matrices: Any, is_turned: bool = True) -> Any:
    return np.swapaxes(matrices, -1, -2) if is_turned else matrices


def matmul(settings: Settings, left: Any, right: Any) -> Result:
    turn_a, turn_b = settings["transposeA"] and left.ndim > 1, settings["transposeB"] and right.ndim > 1
    a = _turned(left, turn_a) if left.ndim > 1 else left[None]
    b = _turned(right, turn_b) if right.ndim > 1 else right[:, None]
    product = a @ b

    def gradients(g: Any) -> list[Any]:
        g = g.reshape(product.shape)
        of_a, of_b = summed_to(g @ _turned(b), a.shape), summed_to(_turned(a) @ g, b.shape)
        return [_turned(of_a, turn_a).reshape(left.shape), _turned(of_b, turn_b).reshape(right.shape)]

    return [product.squeeze((-2,) * (left.ndim == 1) + (-1,) * (right.ndim == 1))], gradients


def inverse(settings: Settings, matrices: Any) -> Result:
    """A matrix that is singular to float64 as well has an inverse of rounding errors, and that is no cure."""
    result = np.full_like(matrices, np.nan)
    for at in np.ndindex(matrices.shape[:-2]):
        if np.isfinite(matrices[at]).all() and np.linalg.cond(matrices[at]) * len(matrices[at]) < 2.0**52:
            result[at] = np.linalg.inv(matrices[at])
    return [result], lambda g: [inverse_gradient(result, g)]


def inverse_gradient(inverted: Any, g: Any) -> Any:
    return -_turned(inverted) @ g @ _turned(inverted)


def softmax(settings: Settings, x: Any) -> Result:
    axis = settings["axis"]
    powers = np.exp(x - x.max(axis, keepdims=True))
    y = powers / powers.sum(axis, keepdims=True)
    return [y], lambda g: [y * (g - (g * y).sum(axis, keepdims=True))]


class _Windows:
    """Where a window's taps fall on a padded NCHW image."""

    def __init__(self, settings: Settings, image: tuple[int, ...], window: tuple[int, ...]) -> None:
        if settings["format"] != "NCHW" or len(image) != 4:
            raise NotRun("only NCHW images have a float64 reference")
        self._window = window
        self._pad, self._stride, self._dilate = (
            [settings.get(f"{name}_{axis}", 1) for axis in "hw"] for name in ("pad", "stride", "dilate")
        )
        spans = zip(image[2:], window, self._pad, self._stride, self._dilate)
        self._counts = [
            (size + 2 * pad - dilate * (taps - 1) - 1) // step + 1 for size, taps, pad, step, dilate in spans
        ]

    def padded(self, image: Any, value: float = 0) -> Any:
        return np.pad(image, [(0, 0), (0, 0), *((pad, pad) for pad in self._pad)], constant_values=value)

    def cropped(self, padded: Any) -> Any:
        return padded[(..., *(slice(pad, -pad or None) for pad in self._pad))]

    def taps(self) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
        """Each tap's index in a filter, and what it covers of the image."""
        for tap in np.ndindex(self._window):
            spans = zip(tap, self._dilate, self._stride, self._counts)
            yield (..., *tap), (..., *(slice(i * d, i * d + (n - 1) * step + 1, step) for i, d, step, n in spans))


class _Correlation:
    """The three products of an image, a filter and a result. Convolution and its transpose share them."""

    def __init__(self, settings: Settings, image: tuple[int, ...], weight: Any) -> None:
        if settings["mode"] != "CROSS_CORRELATION":
            raise NotRun("a flipped convolution has no float64 reference")
        self._windows, self._image, self._shape = _Windows(settings, image, weight.shape[-2:]), image, weight.shape
        self._weight = weight if weight.ndim == 5 else weight[None]

    def _product(self, formula: str, images: Any, other: Any) -> Any:
        return np.einsum(formula, self._grouped(images), other, optimize=True)

    def _grouped(self, images: Any) -> Any:
        return images.reshape(len(images), len(self._weight), -1, *images.shape[2:])

    def result(self, image: Any) -> Any:
        padded, taps = self._windows.padded(image), self._windows.taps()
        total: Any = sum(self._product("ngihw,goi->ngohw", padded[seen], self._weight[tap]) for tap, seen in taps)
        return total.reshape(len(image), -1, *total.shape[3:])

    def image(self, result: Any) -> Any:
        padded = self._windows.padded(np.zeros(self._image))
        for tap, seen in self._windows.taps():
            padded[seen] += self._product("ngohw,goi->ngihw", result, self._weight[tap]).reshape(padded[seen].shape)
        return self._windows.cropped(padded)

    def weight(self, image: Any, result: Any) -> Any:
        padded, gradient = self._windows.padded(image), np.zeros(self._weight.shape)
        for tap, seen in self._windows.taps():
            gradient[tap] = self._product("ngihw,ngohw->goi", padded[seen], self._grouped(result))
        return gradient.reshape(self._shape)


def convolution(settings: Settings, x: Any, weight: Any) -> Result:
    products = _Correlation(settings, x.shape, weight)
    return [products.result(x)], lambda g: [products.image(g), products.weight(x, g)]


def transposed_convolution(settings: Settings, weight: Any, x: Any) -> Result:
    sizes = [
        (size - 1) * settings[f"stride_{axis}"]
        + settings[f"dilate_{axis}"] * (taps - 1)
        + 1
        - 2 * settings[f"pad_{axis}"]
        for axis, size, taps in zip("hw", x.shape[2:], weight.shape[-2:])
    ]
    channels = weight.shape[-3] * (len(weight) if weight.ndim == 5 else 1)
    products = _Correlation(settings, (len(x), channels, *sizes), weight)
    return [products.image(x)], lambda g: [products.weight(g, x), products.result(g)]


def pooling(settings: Settings, x: Any) -> Result:
    windows, is_max = (
        _Windows(settings, x.shape, (settings["window_h"], settings["window_w"])),
        settings["mode"] == "MAX",
    )
    padded, covered = windows.padded(x, -np.inf if is_max else 0), [seen for _, seen in windows.taps()]
    counted = windows.padded(np.ones_like(x), float(settings["mode"] == "AVERAGE"))
    count, taps = sum(counted[seen] for seen in covered), np.stack([padded[seen] for seen in covered])
    y = taps.max(0) if is_max else taps.sum(0) / count

    def gradients(g: Any) -> list[Any]:
        total = np.zeros_like(padded)
        for seen in covered:
            total[seen] += np.where(padded[seen] == y, g, 0) if is_max else g / count
        return [windows.cropped(total)]

    return [y], gradients


def adaptive_pooling(settings: Settings, x: Any, size: Any) -> Result:
    fixed = dict(settings)
    for axis, old, new in zip("hw", x.shape[2:], map(int, size)):
        fixed.update({f"pad_{axis}": 0, f"stride_{axis}": old // new, f"window_{axis}": old - (new - 1) * (old // new)})
    return pooling(fixed, x)


def _normalised(x: Any, grouped: Any, axes: tuple[int, ...], eps: float, weight: Any, bias: Any) -> Result:
    """`grouped` is `x`, reshaped so that the statistics run along `axes`."""
    spread = np.sqrt(grouped.var(axes, keepdims=True) + eps)
    unit = (grouped - grouped.mean(axes, keepdims=True)) / spread

    def gradients(g: Any) -> list[Any]:
        inner = (g * weight).reshape(grouped.shape)
        of_x = (inner - inner.mean(axes, keepdims=True) - unit * (inner * unit).mean(axes, keepdims=True)) / spread
        return [of_x.reshape(x.shape), *(summed_to(each, np.shape(weight)) for each in (g * unit.reshape(x.shape), g))]

    return [unit.reshape(x.shape) * weight + bias], gradients


def batch_norm(settings: Settings, x: Any, weight: Any, bias: Any, *running: Any) -> Result:
    if settings["fwd_mode"] != "TRAINING":
        spread = np.sqrt(running[1] + settings["epsilon"])
        unit = (x - running[0]) / spread
        return [unit * weight + bias], lambda g: [
            g * weight / spread,
            *(summed_to(e, bias.shape) for e in (g * unit, g)),
        ]
    axes, share = tuple(axis for axis, length in enumerate(weight.shape) if length == 1), settings["avg_factor"]
    outputs, gradients = _normalised(x, x, axes, settings["epsilon"], weight, bias)
    count = np.float64(x.size // weight.size)
    latest = x.mean(axes, keepdims=True), x.var(axes, keepdims=True) * count / (count - 1)
    return outputs + [(1 - share) * old + share * new for old, new in zip(running, latest)], gradients


def layer_norm(settings: Settings, x: Any, weight: Any = 1.0, bias: Any = 0.0) -> Result:
    return _normalised(x, x.reshape(-1, settings["normalized_size"]), (1,), settings["eps"], weight, bias)


def group_norm(settings: Settings, x: Any, *affine: Any) -> Result:
    weight, bias = [each.reshape(-1, *[1] * (x.ndim - 2)) for each in affine] or (1.0, 0.0)
    return _normalised(x, x.reshape(len(x) * settings["group"], -1), (1,), settings["eps"], weight, bias)
