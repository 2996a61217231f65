"""What an adapter gives this package: ops that it can run one at a time, and a step that walks them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Callable, List

from ...core.base.locations import Site
from ...core.replay.results import Switch
from ...core.replay.templates import CodeTemplates
from ...core.trace.graph import Input, Op, Value

CPU = "cpu"

# Takes the inputs, a device, and the dtypes to swap in the op's own settings. Raises NotRun if there is no such kernel.
Compute = Callable[[List[Any], str, "Mapping[str, str]"], List[Any]]


@dataclass(eq=False)
class Cell:
    """`data` is a NumPy array, or a framework's object that only its own ops can read."""

    data: Any
    given: Input | None = None
    value: Value | None = None
    # The dtype that it has when nothing is widened.
    declared: str | None = None


@dataclass(frozen=True)
class Place:
    """Where an op stands in the user's program. A backward op stands where its forward op does."""

    phase: str = "forward"
    site: Site | None = None
    inner_site: Site | None = None
    module: str | None = None
    replica: int | None = None
    # The key of the forward op whose derivative this is.
    forward: Hashable | None = None
    # The user's functions that it runs in, as (file, name), where the framework records them.
    callers: frozenset[tuple[str, str]] = frozenset()


@dataclass(eq=False)
class Node:
    # The same in every replay.
    key: Hashable
    name: str
    # The name that the rules in `failure` and `guards` know, such as "div", "sqrt", "mean" or "linalg_inv".
    kind: str
    compute: Compute
    place: Place = Place()
    # CPU is the reference. Anything else, a second CPU device too, is checked against it.
    device: str = CPU
    is_random: bool = False
    # Its settings as JSON, if a capsule may run it.
    settings: dict[str, Any] | None = None


@dataclass
class Ending:
    losses: list[Cell]
    # What else must be finite, by a plural noun: "gradients", "weights".
    checked: dict[str, list[Cell]]
    # Measured against `Step.gradient_ceiling`, and checked by a capsule.
    gradients: list[Cell] = field(default_factory=list)
    # From a compiled run: whether each op that was asked about gave finite results.
    peeked: dict[Hashable, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class Framework:
    name: str
    templates: CodeTemplates
    describe_stack: Callable[[list[str]], dict[str, Any]]
    # The device of that name, or the default one. Raises NotRun if there is none.
    choose_device: Callable[[str | None], str]
    # A capsule's op, from its name, settings and device. Raises CapsuleError unless the op is listed.
    unpack_op: Callable[[str, dict[str, Any], str], Node]
    # For the standalone script: source that defines `run(device, inputs)`, from an op's name and settings.
    script_for: Callable[[str, dict[str, Any]], str]
    # NumPy has no bfloat16 of its own.
    bfloat16: Any = None
    switches_for: Callable[[Op], dict[str, Switch]] = lambda op: {}
