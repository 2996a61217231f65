"""NaN in the output of a model in eval mode. It does harm once it reaches a loss, or a number that the script reads."""

from __future__ import annotations

import copy
import math
from typing import Any, NamedTuple

from torch import Tensor

from ..base import measure
from ..base.arguments import tensors_in
from ..record.calls import Call, Link, size_in_bytes
from ..record.program import Program
from .bad_steps import BadSteps, TorchBadStep

_MOST_BYTES_COPIED = 32 << 20
_MOST_OUTPUTS_READ = 4
# On an accelerator, calls stay unread until their inputs come to this much, or the script reads a bad number.
_MOST_BYTES_UNREAD, _MOST_CALLS_UNREAD = 16 << 20, 1024


class _Unread(NamedTuple):
    call: Call
    slots: list[int]
    # The largest element of each output, which is NaN if any is.
    peaks: measure.Measurement
    # The script may be done with its loader by the time that it reads the loss.
    owners: list[Any]


class EvaluationWatch:
    def __init__(self, bad_steps: BadSteps) -> None:
        self._bad_steps, self._session, self._tape = bad_steps, bad_steps.session, bad_steps.tape
        # The first bad call since the last training step. The script may yet mask its NaN.
        self._suspect: tuple[TorchBadStep, list[Any]] | None = None
        self._unread: list[_Unread] = []
        self._bytes_unread = 0
        self._is_reported = False

    def forget(self) -> None:
        self._suspect, self._unread, self._bytes_unread = None, [], 0

    def model_called(self, call: Call, result: Any) -> None:
        session, modules = self._session, call.modules
        if self._suspect or self._is_reported or modules is None or not modules.has_parameters or modules.is_training:
            return
        # A model that is in eval mode before any training is a teacher or an encoder, and part of the data code.
        if not session.steps or session.finding is not None or not session.stopping.weights_finite:
            return
        outputs = enumerate(map(measure.floats_of, tensors_in(result)[:_MOST_OUTPUTS_READ]))
        peaks = {slot: _peak_of(each) for slot, each in outputs if each is not None}
        is_on_host = all(peak.is_cpu for peak in peaks.values())
        if is_on_host and not any(map(math.isnan, peaks.values())):
            return
        owners = [held.source.delivery.source.owners() for held in call.held if held.source]
        self._unread.append(_Unread(copy.copy(call), list(peaks), measure.Measurement([*peaks.values()], []), owners))
        self._bytes_unread += sum(size_in_bytes(held.tensor) for held in call.held)
        if is_on_host or self._bytes_unread > _MOST_BYTES_UNREAD or len(self._unread) >= _MOST_CALLS_UNREAD:
            self._read()

    def _read(self) -> None:
        unread, self._unread, self._bytes_unread = self._unread, [], 0
        measure.fetch([each.peaks for each in unread])
        for call, slots, peaks, owners in unread:
            bad = [slot for slot, peak in zip(slots, peaks.result()[0]) if math.isnan(peak)]
            if bad:
                call.in_graph, call.links = True, []
                for held in call.held:
                    if not held.is_stale:
                        held.copy_if_within(_MOST_BYTES_COPIED)
                program = Program([call], goal=Link(call, bad[0])).add_preparation(self._tape.recent_calls)
                what = "the model's output held NaN in evaluation"
                self._suspect = self._bad_steps.make(program, "evaluation", what, call.where), owners
                return

    def bad_number_read(self) -> None:
        paused = self._tape.pause()
        try:
            self._bad_steps.late.settle()
            self._read()
            suspect, self._suspect = self._suspect, None
            if suspect is not None and self._session.finding is None:
                self._is_reported = True
                self._session.report_aside(suspect[0].recorded, suspect[0].symptom, suspect[0].prepare())
        finally:
            self._tape.resume(paused)


def _peak_of(values: Tensor) -> Tensor:
    return (values.abs() if values.is_complex() else values).detach().max()
