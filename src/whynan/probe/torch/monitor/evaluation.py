"""NaN in the output of a model in eval mode. It does harm once it reaches a loss, or a number that the script reads."""

from __future__ import annotations

import copy
from typing import Any

from ..base import measure
from ..base.arguments import tensors_in
from ..record.calls import Call, Link
from ..record.program import Program
from .bad_steps import BadSteps, TorchBadStep

_MOST_BYTES_COPIED = 32 << 20
_MOST_OUTPUTS_READ = 4


class EvaluationWatch:
    def __init__(self, bad_steps: BadSteps) -> None:
        self._bad_steps, self._session, self._tape = bad_steps, bad_steps.session, bad_steps.tape
        # The first bad call since the last training step. The script may yet mask its NaN.
        self.suspect: tuple[TorchBadStep, list[Any]] | None = None
        self._is_reported = False

    def model_called(self, call: Call, result: Any) -> None:
        session, modules = self._session, call.modules
        if self.suspect or self._is_reported or modules is None or not modules.has_parameters or modules.is_training:
            return
        # A model that is in eval mode before any training is a teacher or an encoder, and part of the data code.
        if not session.steps or session.finding is not None or not session.stopping.weights_finite:
            return
        outputs = tensors_in(result)[:_MOST_OUTPUTS_READ]
        slot = next(
            (slot for slot, each in enumerate(outputs) if not measure.is_finite(each) and measure.has_nan(each)), None
        )
        if slot is None:
            return
        whole = copy.copy(call)
        whole.in_graph, whole.links = True, []
        for held in whole.held:
            held.copy_if_within(_MOST_BYTES_COPIED)
        program = Program([whole], goal=Link(whole, slot)).add_preparation(self._tape.recent_calls)
        step = self._bad_steps.make(program, "evaluation", "the model's output held NaN in evaluation", call.where)
        # The script may be done with its loader by the time that it reads the loss.
        self.suspect = step, [delivery.source.owners() for delivery in program.deliveries()]

    def bad_number_read(self) -> None:
        suspect, self.suspect = self.suspect, None
        if suspect is not None and self._session.finding is None:
            self._is_reported, paused = True, self._tape.pause()
            try:
                self._session.report_aside(suspect[0].recorded, suspect[0].symptom, suspect[0].prepare())
            finally:
                self._tape.resume(paused)
