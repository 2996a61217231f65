"""What keeps an op away from its singularity."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..trace.failure_kinds import is_matrix_op
from ..trace.graph import LARGEST, SIXTEEN_BIT, Op

RIDGE = 1e-4
_EPSILONS = ["1e-8", "1e-4", "1e-2"]
_CAST = ("exp", "pow", "sum", "mean", "square", "cumsum", "prod", "sigmoid", "softmax")
_DIVISIONS = ("div", "true_divide", "divide", "truediv", "itruediv", "idiv", "realdiv")
_MATRIX_CALLS = ("inverse", "inv", "matinv", "solve", "cholesky", "eigh", "eig", "eigvalsh", "svd", "svdvals",
                 "logdet", "slogdet", "det", "qr", "pinv", "pinverse", "lstsq")  # fmt: skip


@dataclass(frozen=True)
class Bound:
    """A change to one operand. Numbers are kept as they are shown: "1 - 1e-6"."""

    # What the op may be called in source code.
    calls: tuple[str, ...]
    advice: str
    operand: int = 0
    low: str | None = None
    high: str | None = None
    shift: str | None = None
    ridge: bool = False
    # The operand is a Python number.
    is_number: bool = False
    # Give 0 where the operand is 0, as for the degree of an isolated node.
    keeps_zero: bool = False
    # Cast it, and leave its value alone.
    dtype: str | None = None


def number_in(text: str) -> float:
    return sum(map(float, text.replace(" - ", " + -").split(" + ")))


def bound_for(op: Op, variant: int = 0) -> Bound | None:
    return next(iter(bounds_for(op)[variant:]), None)


def bounds_for(op: Op) -> list[Bound]:
    """The least change first. A larger epsilon is for where a tiny one leaves a finite and absurd result."""
    first = _least_bound(op)
    if first is None:
        return [Bound((op.kind,), f"Compute {op.name} in float32", dtype="float32")] * _is_worth_casting(op)
    bounds = [first]
    if first.low in _EPSILONS and not first.is_number:
        bounds += [replace(first, low=each) for each in _EPSILONS[_EPSILONS.index(first.low) + 1 :]]
    if first.high == "30":
        bounds += [replace(first, high=each) for each in ("20", "15", "10")]
    is_inverse = op.kind in ("rsqrt", "reciprocal") or (op.kind == "pow" and min(op.broken_element[1:2], default=0) < 0)
    if is_inverse and op.broken_element[:1] == [0] and not op.inputs[0].uses_weights:
        bounds.insert(0, Bound(first.calls, f"Let {op.name} give 0 where its operand is 0", keeps_zero=True))
    cast = Bound(first.calls, f"Compute {op.name} in float32", dtype="float32")
    return bounds + [cast] * _is_worth_casting(op)


def _is_worth_casting(op: Op) -> bool:
    return op.kind in _CAST and bool(op.inputs) and op.inputs[0].dtype in SIXTEEN_BIT


def _least_bound(op: Op) -> Bound | None:
    name = op.kind
    dtype = next((value.dtype for value in (*op.outputs, *op.inputs) if value.dtype in LARGEST), "float32")
    tiny = "1e-4" if dtype == "float16" else "1e-8"
    margin = "1e-2" if dtype in SIXTEEN_BIT else "1e-6"
    calls, below_one = (name, f"arc{name[1:]}"), f"1 - {margin}"
    if name in ("sqrt", "rsqrt", "log", "log2", "log10", "lgamma", "digamma"):
        return Bound((name,), f"Keep the operand of {name} above 0", low=tiny)
    if name == "pow" and op.inputs and op.inputs[0].magnitude < 1e4:
        return Bound(("pow", "ipow", "power"), "Keep the base of the power above 0", low=tiny)
    if name in ("div", "reciprocal") and len(op.inputs) == (2 if name == "div" else 1):
        return _division(op, tiny)
    if name == "div" and len(op.inputs) == 1 and op.broken_element[1:2] == [0]:
        low = tiny if op.scalars else "1"
        return Bound(_DIVISIONS, "Keep the divisor above 0", 1, low=low, is_number=True)
    if name in ("acos", "asin", "atanh", "erfinv"):
        return Bound(calls, f"Keep the operand of {name} inside (-1, 1)", low=f"-1 + {margin}", high=below_one)
    if name in ("acosh", "log1p", "logit"):
        low = {"acosh": f"1 + {margin}", "log1p": f"-1 + {margin}", "logit": margin}[name]
        high = below_one if name == "logit" else None
        return Bound(calls, f"Keep the operand of {name} inside its domain", low=low, high=high)
    if name in ("exp", "expm1"):
        return Bound((name,), f"Cap the operand of {name}", high="10" if dtype == "float16" else "30")
    if name == "xlogy":
        return Bound((name,), "Keep the second operand of xlogy above 0", 1, low=tiny)
    if name in ("atan2", "hypot"):
        return Bound((name, "arctan2"), f"Move {name} off the origin", 1, shift=margin)
    return Bound(_MATRIX_CALLS, "Add a small ridge to the matrix", ridge=True) if is_matrix_op(name) else None


def _division(op: Op, tiny: str) -> Bound:
    divisor = op.inputs[-1]
    calls, operand = (_DIVISIONS, 1) if op.kind == "div" else (("reciprocal", "rdiv", "rtruediv"), 0)
    if divisor.dtype not in LARGEST:
        return Bound(calls, "Keep the count in the divisor at 1 or more", operand, low="1")
    if divisor.low >= 0:
        return Bound(calls, "Keep the divisor away from 0", operand, low=tiny)
    return Bound(calls, "Keep the divisor away from 0", operand, shift=tiny)
