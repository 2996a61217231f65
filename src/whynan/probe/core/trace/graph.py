"""A replayed step as a graph of ops and summarised values, with nothing of any framework in it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum

from ..base.locations import Site

SIXTEEN_BIT = ("float16", "bfloat16")
LARGEST = {"float16": 65504.0, "bfloat16": 3.39e38, "float32": 3.4e38, "float64": 1.79e308}
# No experiment widens these: the kernels that take them take nothing else.
LARGEST_IN_8_BITS = {
    "float8_e4m3fn": 448.0,
    "float8_e4m3fnuz": 240.0,
    "float8_e5m2": 57344.0,
    "float8_e5m2fnuz": 57344.0,
}
# The kind of an op that stands for a function of the script's, whose kernels are hidden.
FUNCTION = "function"


class Role(Enum):
    """What a value is that no op of the trace made."""

    WEIGHT = "weight"
    BUFFER = "buffer"
    SLOT = "optimizer state"
    BATCH = "input"
    CONSTANT = "constant"
    # Computed before the step, by work that the replay could not repeat.
    UNTRACED = "value"


@dataclass(frozen=True)
class Input:
    role: Role
    name: str = ""
    # Where the step first uses an input, or where a weight was last written.
    site: Site | None = None
    written_by: str | None = None
    bad_from_start: bool = False
    # A finite weight that training began with, and whose values look like memory that nothing has written.
    is_garbage: bool = False
    # An optimizer's sum of squares that was loaded with a negative entry.
    is_negative_square: bool = False
    # Written during the step, by code that is no op of the framework.
    is_raw: bool = False
    # Where a model made a bad value, shortly before this one came from outside the framework.
    may_come_from: Site | None = None
    # An input that was made of no data, such as the ones that a causal mask is cut from.
    is_pattern: bool = False
    # For a bad input: a call of a model, or one on its output, that went into it and cannot be repeated.
    computed_at: Site | None = None
    # False for an input that comes of random numbers and fixed tables alone, and then where those were drawn.
    holds_data: bool = True
    drawn_at: Site | None = None


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: str
    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    # The range of the finite elements.
    low: float = 0.0
    high: float = 0.0
    producer: Op | None = None
    given: Input | None = None
    on_accelerator: bool = False
    uses_weights: bool = False
    uses_batch: bool = False
    # Of the inputs behind it: whether any holds data, and where one was drawn at random.
    uses_data: bool = False
    drawn_at: Site | None = None
    # Where a fault may begin: which blocks hold NaN or Inf, with the first axis down and the others across.
    bad_map: list[list[bool]] = field(default_factory=list)

    @property
    def bad(self) -> bool:
        return bool(self.nan or self.posinf or self.neginf)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))

    def describe(self) -> str:
        counts = (("NaN", self.nan), ("+inf", self.posinf), ("-inf", self.neginf))
        parts = [f"{count} {name}" for name, count in counts if count]
        if self.size > self.nan + self.posinf + self.neginf:
            parts.append(f"{self.low:.4g}" if self.low == self.high else f"{self.low:.4g} to {self.high:.4g}")
        return f"{self.dtype}{list(self.shape)}: {', '.join(parts) or 'empty'}"


@dataclass(eq=False)
class Op:
    index: int
    name: str
    phase: str
    inputs: list[Value]
    # The framework's own full name for what ran.
    kernel: str = ""
    scalars: list[float] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    site: Site | None = None
    inner_site: Site | None = None
    module: str | None = None
    device: str = "cpu"
    # Which of a process's replicas ran it, where it has several.
    replica: int | None = None
    # For a backward op, the forward op whose derivative it computes.
    forward: Op | None = None
    # It ran while the batch was being prepared, before any gradient was recorded.
    prepares_batch: bool = False
    compiled: bool = False
    # Of an inverse, solve or decomposition: the largest condition number among its matrices.
    condition: float | None = None
    is_builtin: bool = True
    # It copies from one device to another.
    is_transfer: bool = False
    # Filled in where an op makes a new kind of bad value: an elementwise op's operands and result at the first
    # broken element, and the indices along the first axis that are broken.
    broken_element: list[float] = field(default_factory=list)
    broken_rows: list[int] = field(default_factory=list)
    # Where the script had made a Python number of a model's bad value, before this op was handed one.
    may_come_from: Site | None = None
    # What the rules know it by, where the framework has a name of its own: "div" for TensorFlow's RealDiv.
    kind: str = ""

    def __post_init__(self) -> None:
        self.kind = self.kind or self.name

    @property
    def makes_new_harm(self) -> bool:
        if any(value.nan for value in self.outputs):
            return not any(value.nan for value in self.inputs)
        return any(value.bad for value in self.outputs) and not any(value.bad for value in self.inputs)

    @property
    def subject(self) -> Op:
        """The op that the user wrote."""
        return self.forward or self


@dataclass
class Trace:
    ops: list[Op]
    # The bad loss, gradient or weight; None if the traced replay was sound.
    symptom: Value | None
    # Other values stood in for some that the step had overwritten.
    is_approximate: bool = False
    # The names of all the weights and buffers that hold NaN.
    bad_state: list[str] = field(default_factory=list)
    # In a pipeline: the stage, and the microbatch.
    stage: tuple[int, int] | None = None
