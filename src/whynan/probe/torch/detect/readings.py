"""All that a backward pass needs from the device, at one synchronisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ...core.record.timeline import Norms
from ..base import measure
from ..record.loss_scales import inherits_an_overflow
from ..record.step import Step


class Numbers(NamedTuple):
    """The loss and the gradient norm are without the loss scale."""

    loss: float | None
    gradient_norm: float
    # This rank's, before any reduction.
    own_norm: float | None
    loss_scale: float | None
    gradients_finite: bool
    has_bad_buffer: bool
    gradients: Norms
    buffers: Norms

    @property
    def is_sound(self) -> bool:
        return self.gradients_finite and math.isfinite(self.loss or 0)


class Reading:
    """Begun just after the pass. `returned` holds the gradients where `.grad` does not, and `merged` an engine's."""

    def __init__(
        self,
        step: Step,
        returned: Sequence[Tensor | None] | None,
        own: list[Tensor] | None,
        buffers: list[Tensor],
        merged: Sequence[Tensor] = (),
    ) -> None:
        held = returned or [measure.gradient_of(leaf) for leaf in step.leaves]
        gradients = [each for each in held if each is not None]
        scalars = [*step.losses, step.scale] if isinstance(step.scale, Tensor) else step.losses
        self.measurement = measure.Measurement(scalars, [*merged, *gradients, *buffers, *(own or ())])
        self.has_own = own is not None
        self._step, self._counts, self._buffers = step, (len(merged), len(gradients)), tuple(map(id, buffers))
        pairs = () if returned else zip(step.leaves, held)
        self._trained = tuple([id(leaf) for leaf, each in pairs if each is not None])

    def numbers(self, is_reduced: bool) -> Numbers:
        step, (merged, gradients), buffers, trained = self._step, self._counts, len(self._buffers), self._trained
        values, norms = self.measurement.result()
        is_merged_finite, norms = math.isfinite(sum(norms[:merged])), norms[merged:]
        scale = None if step.scale is None else (values.pop() if isinstance(step.scale, Tensor) else step.scale) or 1.0
        loss = sum(values) / (scale if scale and step.is_loss_scaled else 1) if values else None
        norm, others = measure.total(norms[:gradients]), norms[gradients:]
        own_norm = None if is_reduced else norm
        if self.has_own:
            own_norm = measure.total(others[buffers:])
            # The squares of a huge, finite gradient overflow. Only a replay can tell that from an infinite one.
            own_norm = None if own_norm == math.inf and not step.is_sharded else own_norm
        is_bad_loss = scale is not None and not math.isfinite(loss or 0)
        if is_bad_loss and (inherits_an_overflow(step.calls) or (step.is_loss_scaled and math.isinf(loss or 0))):
            loss, norm = None, math.inf
        are_finite = math.isfinite(norm) and is_merged_finite and not (step.is_sharded and math.isnan(own_norm or 0))
        by_weight = Norms(
            trained, norms[: len(trained)] if scale is None else [each / scale for each in norms[: len(trained)]]
        )
        by_buffer = Norms(self._buffers, others[:buffers])
        has_bad_buffer = not math.isfinite(sum(by_buffer.values))
        return Numbers(loss, norm / (scale or 1), own_norm, scale, are_finite, has_bad_buffer, by_weight, by_buffer)
