"""Decide when a buffer that is not finite does harm. The loss can stay finite for epochs afterwards."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...core.diagnose.fix_trials import try_fixes
from ..base import internals, measure
from ..base.arguments import tensors_in
from ..detect.buffers import Buffer, copied_buffers
from ..record.calls import Call, Link, with_ancestors
from ..record.program import Program
from ..record.step import Step
from .bad_steps import BadSteps

_MOST_BUFFERS_EXAMINED = 3


class BufferWatch:
    def __init__(self, bad_steps: BadSteps) -> None:
        self.bad_steps, self.session, self.tape = bad_steps, bad_steps.session, bad_steps.tape
        self._known_bad: set[tuple[int, str]] = set()

    def to_check(self, step: Step) -> list[Tensor]:
        """The step's buffers as they are now. A model may have hundreds, so nothing is built for each."""
        return [
            now
            for call in step.calls
            if call.modules is not None
            for reference, name, before in call.modules.buffers
            if before.dtype.is_floating_point
            and (module := reference()) is not None
            and not (self._known_bad and (id(module), name) in self._known_bad)
            and (now := internals.buffers_of(module)[name]) is not None
        ]

    def examine(self, step: Step, number: int) -> None:
        """One of those `to_check` was not finite."""
        for buffer in copied_buffers(step.calls):
            if buffer.key not in self._known_bad and not (
                measure.is_finite(buffer.now) or self.session.has_healed(number)
            ):
                self._bad_buffer(buffer, number)

    def _bad_buffer(self, buffer: Buffer, number: int) -> None:
        self._known_bad.add(buffer.key)
        is_news = buffer.just_got_nan and len(self.bad_steps.corrupted_buffers) < _MOST_BUFFERS_EXAMINED
        if self.session.finding is not None or not (buffer.is_running_statistic or is_news):
            return
        what = f"the buffer {buffer.name} was not finite"
        bad_step = self.bad_steps.make(buffer.program(self.tape), "forward", what, buffer.call.where, number)
        if buffer.is_running_statistic:
            self.bad_steps.triage.report(bad_step)
            return
        name = bad_step.recorded.name_of(buffer.module, buffer.name)
        runner = self.session.examine(bad_step.recorded, bad_step.symptom)
        try_fixes(runner)
        self.bad_steps.corrupted_buffers[name] = runner.facts
        self.session.note(name, f"The buffer {name} got a NaN at step {number}.")

    def model_called(self, call: Call, result: Any) -> None:
        if not self.bad_steps.corrupted_buffers or self.session.finding is not None or call.modules is None:
            return
        corrupted = {module for module, _ in self._known_bad}
        slot = next((slot for slot, tensor in enumerate(tensors_in(result)) if measure.has_nan(tensor)), None)
        if slot is not None and any(id(module) in corrupted for module in call.modules.modules()):
            program = Program(with_ancestors([call]), goal=Link(call, slot))
            self.bad_steps.triage.report(
                self.bad_steps.make(program, "forward", "the model's output held NaN", call.where)
            )
