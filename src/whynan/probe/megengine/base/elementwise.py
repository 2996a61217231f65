"""MegEngine's elementwise modes in NumPy: for each, its value and then its derivative for each operand."""

from __future__ import annotations

import math
from typing import Any, Callable

import numpy as np

_erf = np.vectorize(math.erf, otypes=[float])


def _sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _normal_cdf(x: Any) -> Any:
    return (1 + _erf(x / math.sqrt(2))) / 2


def _hard_sigmoid(x: Any) -> Any:
    return np.clip(x + 3, 0, 6) / 6


def _only(condition: Any, gradient: Any) -> Any:
    """A selection and no product, so that Inf in the other branch does not become NaN."""
    return np.where(condition, gradient, 0)


# A derivative takes the result's gradient and the operands. None, or no entry, means that there is none.
MODES: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "ADD": (np.add, lambda g, x, y: g, lambda g, x, y: g),
    "SUB": (np.subtract, lambda g, x, y: g, lambda g, x, y: -g),
    "MUL": (np.multiply, lambda g, x, y: g * y, lambda g, x, y: g * x),
    "TRUE_DIV": (np.true_divide, lambda g, x, y: g / y, lambda g, x, y: -g * x / y**2),
    "POW": (np.float_power, lambda g, x, y: g * y * np.float_power(x, y - 1), lambda g, x, y: g * x**y * np.log(x)),
    "MAX": (np.maximum, lambda g, x, y: _only(x > y, g), lambda g, x, y: _only(x <= y, g)),
    "MIN": (np.minimum, lambda g, x, y: _only(x < y, g), lambda g, x, y: _only(x >= y, g)),
    "CLIP": (np.clip, lambda g, x, low, high: _only((low <= x) & (x <= high), g)),
    "ATAN2": (np.arctan2, lambda g, y, x: g * x / (x * x + y * y), lambda g, y, x: -g * y / (x * x + y * y)),
    "LOG_SUM_EXP": (np.logaddexp, lambda g, x, y: g * _sigmoid(x - y), lambda g, x, y: g * _sigmoid(y - x)),
    "SWITCH_GT0": (lambda x, y: _only(x > 0, y), None, lambda g, x, y: _only(x > 0, g)),
    "PRELU": (
        lambda x, slope: np.where(x > 0, x, x * slope),
        lambda g, x, slope: np.where(x > 0, g, g * slope),
        lambda g, x, slope: _only(x <= 0, g * x),
    ),
    "NEGATE": (np.negative, lambda g, x: -g),
    "ABS": (np.abs, lambda g, x: np.where(x > 0, g, -g)),
    "SQUARE": (np.square, lambda g, x: 2 * g * x),
    "SQRT": (np.sqrt, lambda g, x: g / (2 * np.sqrt(x))),
    "EXP": (np.exp, lambda g, x: g * np.exp(x)),
    "EXPM1": (np.expm1, lambda g, x: g * np.exp(x)),
    "LOG": (np.log, lambda g, x: g / x),
    "LOG1P": (np.log1p, lambda g, x: g / (1 + x)),
    "SIN": (np.sin, lambda g, x: g * np.cos(x)),
    "COS": (np.cos, lambda g, x: -g * np.sin(x)),
    "TAN": (np.tan, lambda g, x: g / np.cos(x) ** 2),
    "ASIN": (np.arcsin, lambda g, x: g / np.sqrt(1 - x * x)),
    "ACOS": (np.arccos, lambda g, x: -g / np.sqrt(1 - x * x)),
    "SINH": (np.sinh, lambda g, x: g * np.cosh(x)),
    "COSH": (np.cosh, lambda g, x: g * np.sinh(x)),
    "TANH": (np.tanh, lambda g, x: g * (1 - np.tanh(x) ** 2)),
    "ASINH": (np.arcsinh, lambda g, x: g / np.sqrt(x * x + 1)),
    "ACOSH": (np.arccosh, lambda g, x: g / np.sqrt(x * x - 1)),
    "ATANH": (np.arctanh, lambda g, x: g / (1 - x * x)),
    "ERF": (_erf, lambda g, x: g * 2 / math.sqrt(math.pi) * np.exp(-x * x)),
    "RELU": (lambda x: np.maximum(x, 0), lambda g, x: _only(x > 0, g)),
    "RELU6": (lambda x: np.clip(x, 0, 6), lambda g, x: _only((x > 0) & (x < 6), g)),
    "SIGMOID": (_sigmoid, lambda g, x: g * _sigmoid(x) * _sigmoid(-x)),
    "LOGSIGMOID": (lambda x: -np.logaddexp(0, -x), lambda g, x: g * _sigmoid(-x)),
    "SOFTPLUS": (lambda x: np.logaddexp(0, x), lambda g, x: g * _sigmoid(x)),
    "SILU": (lambda x: x * _sigmoid(x), lambda g, x: g * _sigmoid(x) * (1 + x * _sigmoid(-x))),
    "GELU": (
        lambda x: x * _normal_cdf(x),
        lambda g, x: g * (_normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
    ),
    "HSIGMOID": (_hard_sigmoid, lambda g, x: _only(np.abs(x) < 3, g / 6)),
    "H_SWISH": (lambda x: x * _hard_sigmoid(x), lambda g, x: g * (_hard_sigmoid(x) + _only(np.abs(x) < 3, x / 6))),
    "FLOOR": (np.floor,),
    "CEIL": (np.ceil,),
    "SIGN": (np.sign,),
    "LT": (np.less,),
    "LEQ": (np.less_equal,),
    "EQ": (np.equal,),
    "NEQ": (np.not_equal,),
    "ISNAN": (np.isnan,),
    "ISINF": (np.isinf,),
}
