"""Measure each training step, and hand it to the core's monitor once its numbers are needed."""

from __future__ import annotations

import math
import threading
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from ..core.oplist import afresh, arrays
from ..core.oplist.monitor import Monitor, Seen
from ..core.oplist.nodes import CPU
from ..core.session import Session
from . import devices
from .framework import FRAMEWORK
from .measure import Measurement
from .patient import JaxPatient
from .step import Call, JaxStep


class Watch:
    def __init__(self, session: Session) -> None:
        self.session, self.monitor = session, Monitor(session, FRAMEWORK)
        # The thread whose step has yet to be read. Meanwhile it can fetch its next batch.
        self.waiting_thread: int | None = None
        self._unread: tuple[Call, Measurement] | None = None
        self._weight_norm: float | None = None
        self._first_state: afresh.State = {}

    def step_dispatched(self, call: Call, at_once: bool) -> None:
        self._unread, self.waiting_thread = (call, Measurement(call)), threading.get_ident()
        if at_once or not self.session.steps or self.session.healer or self.session.settings.steps:
            self.settle()

    def settle(self) -> None:
        if self._unread is None:
            return
        (call, measurement), self._unread, self.waiting_thread = self._unread, None, None
        session, layout, numbers = self.session, call.layout, measurement.read()
        is_first, weights_are_sound = not session.steps, math.isfinite(numbers.weight_norm)
        if is_first:
            self._describe_run(call)
        if not layout.new_weights:
            self.monitor.after_update(weights_are_sound)
            self._weight_norm, session.updates = numbers.weight_norm, session.steps
        record = lru_cache(None)(lambda: JaxStep(call, is_first, self._first_state))
        seen = Seen(numbers.loss, numbers.gradient_norm, self._weight_norm, lambda: call.where.site, lambda _: record())
        seen.weights_are_sound = weights_are_sound if layout.new_weights else None
        seen.bad_buffer = None if numbers.statistics_are_finite else "of a running statistic"
        seen.update_site = lambda: record().update_site() if layout.new_weights else None
        seen.patient = JaxPatient(call) if session.healer else None
        self.monitor.after_step(seen)
        self._weight_norm = numbers.weight_norm if weights_are_sound else self._weight_norm

    def _describe_run(self, call: Call) -> None:
        layout, inputs = call.layout, call.arguments.arrays
        results = [each for each in jax.tree_util.tree_leaves(call.result) if isinstance(each, jax.Array)]
        used = {devices.name_of(device) for each in results for device in each.sharding.addressable_devices}
        self.monitor.describe_run(sorted(used - {CPU}), inputs[layout.weights[0]].dtype.name)
        if layout.loss is None:
            self.session.note("loss", "The step returns no loss, so only its weights and gradients were checked.")
        state: dict[int, Any] = {source: inputs[source] for source in layout.successors.values()}
        is_local = all(getattr(each, "is_fully_addressable", True) for each in state.values())
        if is_local and sum(each.nbytes for each in state.values()) <= afresh.MOST_BYTES_KEPT:
            self._first_state = {at: np.array(each) for at, each in state.items()}
            self._weight_norm = arrays.norm(self._first_state[at] for at in layout.weights if at in state)

    def finish(self) -> None:
        self.settle()
        if self.monitor.pending is not None:
            step = self.monitor.pending[1].step
            self.session.note("unused", f"Gradients were not finite at step {step}, and no later step was seen.")
