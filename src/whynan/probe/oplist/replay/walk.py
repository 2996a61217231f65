"""One walk through a step. Every value and op passes through here, where an experiment can change it."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable

from ...core.base.errors import NotRun
from ...core.replay.results import Advice
from ...core.trace.graph import Input
from ..base import arrays
from ..base.nodes import CPU, Cell, Ending, Node

Proceed = Callable[[Node, "list[Cell]"], "list[Cell]"]


@dataclass
class Baseline:
    """What the first replay saw, so that later ones differ from it only by their own change."""

    dtypes: dict[Hashable, list[str]] = field(default_factory=dict)
    draws: dict[tuple[Hashable, int], list[Any]] = field(default_factory=dict)


class Intervention:
    def given(self, cell: Cell, device: str) -> Cell:
        return cell

    def apply(self, proceed: Proceed, node: Node, inputs: list[Cell]) -> list[Cell]:
        return proceed(node, inputs)


class Replay:
    def __init__(self, baseline: Baseline, deadline: float, *interventions: Intervention) -> None:
        """The first intervention is the outermost: it sees what the later ones return."""
        self.devices: dict[str, None] = {}
        self._baseline, self._deadline, self._interventions = baseline, deadline, interventions
        self._draws_made: Counter[Hashable] = Counter()

    def given(self, data: Any, given: Input, device: str = CPU) -> Cell:
        cell = Cell(data, given)
        for intervention in reversed(self._interventions):
            cell = intervention.given(cell, device)
        return cell

    def apply(self, node: Node, inputs: list[Cell]) -> list[Cell]:
        if time.monotonic() > self._deadline:
            raise NotRun("the time budget ran out")
        self.devices[node.device] = None
        outputs = self._through(0, node, inputs)
        self._baseline.dtypes.setdefault(node.key, [arrays.dtype_of(cell.data) for cell in outputs])
        return outputs

    def _through(self, depth: int, node: Node, inputs: list[Cell]) -> list[Cell]:
        if depth < len(self._interventions):
            return self._interventions[depth].apply(lambda *call: self._through(depth + 1, *call), node, inputs)
        operands = [cell.data for cell in inputs]
        if not node.is_random:
            return [Cell(data) for data in node.compute(operands, node.device, {})]
        self._draws_made[node.key] += 1
        draw = node.key, self._draws_made[node.key]
        if draw not in self._baseline.draws:
            self._baseline.draws[draw] = node.compute(operands, node.device, {})
        return [Cell(data) for data in self._baseline.draws[draw]]


class Step:
    """One recorded training step. Nothing here may change the live run."""

    # A gradient norm above this is the symptom, though it is finite.
    gradient_ceiling: float | None = None
    # Some of what it consumed, such as random numbers, could not be recorded.
    is_approximate = False
    # For a step that runs as a compiled whole: how to do without the compiler, or one optimisation of it.
    uncompiled: Advice | None = None
    optimisations: Mapping[str, Advice] = {}
    # For `train_afresh`.
    deadline = math.inf

    def walk(self, replay: Replay) -> Ending:
        raise NotRun("the ops that led to it were not recorded")

    def run_compiled(self, without: str | None = None, peek: Sequence[Hashable] = ()) -> Ending:
        raise NotRun("the step is not compiled")

    def train_afresh(self, divisor: float, updates: int) -> list[float]:
        """See `retraining.Train`."""
        raise NotRun("the update was not recorded with the step")
