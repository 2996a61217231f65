"""How an op makes NaN or Inf from sound operands: one small rule for each kind of op."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum

from .graph import LARGEST, LARGEST_IN_8_BITS, Input, Op, Role, Value
from .origin import ALLOCATIONS, Origin


class Kind(Enum):
    SINGULAR = "singular"
    OVERFLOW = "overflow"
    MASKED = "masked"
    UNINITIALISED = "uninitialised"
    WRITTEN = "written"
    UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class Failure:
    kind: Kind
    # Completes the sentence "<op> ...".
    phrase: str
    # The operands whose values are at fault.
    operands: tuple[Value, ...]

    @property
    def uses_weights(self) -> bool:
        return any(operand.uses_weights for operand in self.operands)

    @property
    def bad_state(self) -> Input | None:
        """The buffer or optimizer slot that is itself outside the op's domain."""
        if self.kind is not Kind.SINGULAR or len(self.operands) != 1:
            return None
        (operand,) = self.operands
        before = operand
        while before.producer is not None and before.producer.inputs:  # an update decays a slot, then adds to it
            before = before.producer.inputs[0]
        if before.given is not None and before.given.is_negative_square and operand.low < 0:
            return before.given
        is_state = operand.given is not None and operand.given.role in (Role.BUFFER, Role.SLOT)
        return operand.given if is_state and operand.producer is None and operand.low < 0 else None

    @property
    def uses_batch(self) -> bool:
        return any(operand.uses_batch for operand in self.operands)


_DIVISOR = {"div": 1, "floor_divide": 1, "remainder": 1, "fmod": 1, "reciprocal": 0, "addcdiv": 2}
_DOMAINS = {
    **dict.fromkeys(("log", "log2", "log10", "rsqrt", "lgamma", "digamma"), "above 0"),
    **dict.fromkeys(("acos", "asin"), "from -1 to 1"),
    **dict.fromkeys(("atanh", "erfinv"), "strictly between -1 and 1"),
    "sqrt": "of 0 or more",
    "log1p": "above -1",
    "acosh": "of 1 or more",
    "logit": "strictly between 0 and 1",
}
SPREADS = ("std", "var", "std_mean", "var_mean")
_NO_DERIVATIVE_AT_A_POINT = ("atan2", "angle", "hypot", "linalg_vector_norm", "norm", "cdist_forward", "xlogy")
MATRIX_OPS = (
    "inv", "solve", "cholesky", "eig", "svd", "det", "lstsq", "linalg_lu", "linalg_qr", "linalg_ldl",
)  # fmt: skip


def is_elementwise(name: str) -> bool:
    """Among the ops whose operands are worth showing at the element that broke."""
    return name in (*_DIVISOR, *_DOMAINS, "pow", "xlogy", "exp", "expm1", "add", "sub", "mul", "square")


def is_matrix_op(name: str) -> bool:
    return name.startswith(("linalg_", "cholesky", "triangular_solve")) and any(part in name for part in MATRIX_OPS)


def explain(origin: Origin) -> Failure | None:
    """None for a value that was bad before any op touched it."""
    op = origin.value.producer
    if op is None:
        return None
    if origin.mask is not None:
        return _masked(op, origin.mask)
    if op.kind in ALLOCATIONS:
        return Failure(Kind.UNINITIALISED, "allocated memory that was read before anything was written to it", ())
    constant = next((scalar for scalar in op.scalars if not math.isfinite(scalar)), None)
    if constant is not None:
        effect = ", and made NaN of it, as in 0 * inf" * turns_infinity_into_nan(op, origin.value)
        return Failure(Kind.WRITTEN, f"was handed the Python number {constant}{effect}", ())
    singular = _derivative_singularity(op, op.forward) if op.forward else _singularity(op)
    return singular or _overflow(op, origin.value)


def turns_infinity_into_nan(op: Op, result: Value) -> bool:
    """For an op that was handed a Python number which is not finite."""
    return bool(result.nan) and not any(map(math.isnan, op.scalars)) and not any(value.nan for value in op.inputs)


def _masked(op: Op, mask: Value) -> Failure:
    # The positions that a fill picks are its integer or boolean operands.
    pickers = tuple(v for v in mask.producer.inputs if v.dtype not in LARGEST) if mask.producer else (mask,)
    if "softmax" in op.kind or "logsumexp" in op.kind:
        return Failure(Kind.MASKED, "got a row in which every position is masked with -inf", pickers)
    targets = tuple(operand for operand in op.inputs if operand.dtype not in LARGEST)
    if targets:
        return Failure(Kind.MASKED, "selected a position that is masked with infinity", pickers + targets)
    return Failure(Kind.MASKED, "computed with a mask's infinity, as in 0 * inf or inf - inf", tuple(op.inputs))


def _singularity(op: Op) -> Failure | None:
    def singular(phrase: str, operands: list[Value]) -> Failure:
        return Failure(Kind.SINGULAR, phrase, tuple(operands))

    element, inputs = op.broken_element, op.inputs
    if op.kind in _DIVISOR and element:
        at = _DIVISOR[op.kind]
        if element[at] == 0:
            return singular(f"computed {element[at - 1] if at else 1:.4g} / 0", inputs[at : at + 1])
    elif op.kind in _DOMAINS and element:
        return singular(f"got {element[0]:.9g}, and needs a value {_DOMAINS[op.kind]}", inputs[:1])
    elif op.kind == "pow" and element and (element[0] == 0 or (element[0] < 0 and element[1] % 1)):
        return singular(f"raised {element[0]:.4g} to the power {element[1]:.4g}", inputs[:1])
    elif op.kind == "xlogy" and element:
        return singular(f"took the logarithm of {element[1]:.4g}", inputs[1:2])
    elif inputs and not inputs[0].size:
        return singular("averaged over no elements", _selectors(inputs[0]))
    elif op.kind in SPREADS and inputs[0].size == op.outputs[0].size:
        return singular("took the unbiased variance of a single element, which is 0/0", inputs[:1])
    elif op.kind.startswith("nll_loss") and op.outputs[-1].magnitude == 0:  # the total weight of the labels
        return singular("averaged over no labels: every one is ignored or has weight 0", inputs[1:])
    elif "batch_norm" in op.kind and (variances := [v for v in inputs if _is_negative_variance(v)]):
        return singular("got a negative running variance", variances)
    elif op.kind == "gather_or_fill":
        return singular("got an index that is out of range, and filled in its place", inputs[1:])
    elif "weight_norm" in op.kind:
        return singular("normalised a weight whose norm is 0", inputs[:1])
    elif "ctc_loss" in op.kind:
        return singular("got a target that no alignment to its input can produce", inputs[1:])
    elif op.kind == "linalg_logdet":
        return singular("got a matrix whose determinant is negative", inputs[:1])
    elif is_matrix_op(op.kind):
        return singular("got a matrix that is singular, or not positive definite", inputs[:1])
    return None


def _is_negative_variance(value: Value) -> bool:
    return value.low < 0 and value.given is not None and value.given.name.endswith(("running_var", "moving_variance"))


def _selectors(empty: Value) -> list[Value]:
    """The mask or indices that selected nothing."""
    while empty.producer is not None:
        emptier = next((operand for operand in empty.producer.inputs if not operand.size), None)
        if emptier is None:
            return [operand for operand in empty.producer.inputs if operand.dtype not in LARGEST]
        empty = emptier
    return [empty]


def _derivative_singularity(op: Op, forward: Op) -> Failure | None:
    inner = _singularity(op)
    if inner is None and forward.kind == "pow" and len(forward.inputs) == 2:  # its derivative is one fused op
        base, exponent = forward.inputs
        if base.low <= 0 <= base.high and exponent.low < 1:
            return Failure(Kind.SINGULAR, "has no finite derivative at 0", (base,))
    if inner is None and forward.kind not in (*_NO_DERIVATIVE_AT_A_POINT, *_DOMAINS) and not is_matrix_op(forward.kind):
        return None
    detail = f" (its derivative {inner.phrase})" if inner and op.kind in (*_DIVISOR, "pow") else ""
    operands = forward.inputs[1:] if forward.kind == "div" and len(forward.inputs) == 2 else forward.inputs
    return Failure(Kind.SINGULAR, f"has no finite derivative at its operand{detail}", tuple(operands))


def _overflow(op: Op, value: Value) -> Failure:
    largest = LARGEST.get(value.dtype) or LARGEST_IN_8_BITS.get(value.dtype)
    operands = tuple(op.inputs)
    # NaN with no Inf beside it is overflow only inside a kernel that sums huge terms.
    huge_operand = largest and any(operand.magnitude**4 > largest for operand in operands if operand.magnitude < 1e70)
    if largest and (value.posinf or value.neginf or huge_operand):
        return Failure(Kind.OVERFLOW, f"overflowed {value.dtype}, whose largest value is {largest:.5g}", operands)
    return Failure(Kind.UNEXPLAINED, "returned NaN from finite operands", operands)
