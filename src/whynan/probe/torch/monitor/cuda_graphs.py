"""Steps that the script captured in a CUDA graph. Their replays run no Python, so only their results can be checked."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...core.record.history import Reading
from ..base import internals, measure
from .bad_steps import BadSteps

_NO_EXPERIMENTS = "a CUDA graph allows no experiment; run without it to learn the cause"


class GraphWatch:
    def __init__(self, bad_steps: BadSteps) -> None:
        self._bad_steps, self._session, self._optimizers = bad_steps, bad_steps.session, bad_steps.optimizers
        # A graph writes its losses to the same memory at every replay.
        self._losses: weakref.WeakKeyDictionary[Any, list[Tensor]] = weakref.WeakKeyDictionary()
        self._being_captured: list[Tensor] = []
        self._unscaled: Any = None

    def loss_scaled(self, loss: Any) -> None:
        self._unscaled = loss

    def backward_captured(self, roots: Sequence[Any]) -> None:
        roots, self._unscaled = roots if self._unscaled is None else [self._unscaled], None
        self._being_captured += [root.detach() for root in roots if isinstance(root, Tensor) and root.numel() == 1]

    def capture_ended(self, graph: Any) -> None:
        self._losses[graph], self._being_captured = self._being_captured, []

    def is_step(self, graph: Any) -> bool:
        """A graphed module replays its part inside a backward pass, which is watched as any other."""
        return bool(self._losses.get(graph)) and not internals.in_backward()

    def replayed(self, graph: Any) -> None:
        session, optimizers, number = self._session, self._optimizers, self._session.steps
        weights = [weight for weight in optimizers.weights() if id(weight) not in optimizers.bad_from_start]
        losses, norms = measure.read(self._losses[graph], weights)
        loss, weight_norm = sum(losses), measure.total(norms)
        session.add_step(Reading(number, loss, None, weight_norm, optimizers.learning_rate()))
        if session.rewind.snapshots.is_due(number) and math.isfinite(weight_norm + loss):
            session.rewind.snapshot(lambda: self._bad_steps.models.read([]), number + 1, number + 1)
        session.stopping.updated(optimizers.key_of(None), math.isfinite(weight_norm))
        if not math.isfinite(loss):
            self._report("forward", f"the loss was {loss}", number, loss, not math.isfinite(weight_norm))
        elif not math.isfinite(weight_norm):
            self._report("update", "the step left a weight that is not finite", number, loss, True)
        self._bad_steps.tape.end_step()
        session.end_step()

    def _report(self, phase: str, what: str, number: int, loss: float, weights_hit: bool) -> None:
        bad_step = self._bad_steps.make(None, phase, what, internals.LOCATOR.here(), number)
        bad_step.recorded.why_no_program = _NO_EXPERIMENTS
        self._bad_steps.triage.report(bad_step, loss=loss, weights_hit=weights_hit)
