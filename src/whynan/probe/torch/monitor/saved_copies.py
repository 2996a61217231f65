"""Weights that are saved without being trained, as a moving average is. No step or update reads them."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from ...core.detect.symptom import SAVED_COPY
from ..base import internals, measure
from .bad_steps import BadSteps


def examine(bad_steps: BadSteps, saved: Sequence[Tensor], trained: Sequence[Tensor]) -> None:
    session = bad_steps.session
    if session.finding is not None or session.earlier_finding is not None:
        return
    own = set(map(internals.storage_of, trained))
    others = [tensor for tensor in saved if internals.storage_of(tensor) not in own]
    norms = measure.read([], others)[1] if others else []
    # -inf alone is a mask.
    bad = [
        t for t, norm in zip(others, norms) if not norm < float("inf") and (measure.has_nan(t) or t.isposinf().any())
    ]
    found = _parameter_among(bad) if bad else None
    if found is None:
        return
    name, weight = found
    write = bad_steps.tape.recent_calls.last_write(weight)
    what = f"the weights that were saved hold {'NaN' if measure.has_nan(weight) else 'Inf'}, in {name}"
    step = bad_steps.make(None, "update", what, write.where if write else internals.LOCATOR.here(), session.steps - 1)
    session.report_aside(step.recorded, replace(step.symptom, kind=SAVED_COPY), None)


def _parameter_among(tensors: Sequence[Tensor]) -> tuple[str, Tensor] | None:
    """Gradients and an optimizer's state have the weights' shapes too."""
    memories = set(map(internals.storage_of, tensors))
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)]
    members = ((name, weight) for module in modules for name, weight in module.named_parameters())
    found = [(name, weight) for name, weight in members if internals.storage_of(weight) in memories]
    return max(found, key=lambda pair: pair[0].count("."), default=None)
