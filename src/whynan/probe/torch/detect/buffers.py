"""A buffer as it was before a forward pass, and as it is after."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn

from ..base import internals, measure
from ..record.calls import Call, with_ancestors
from ..record.program import Program
from ..record.tape import Tape


class Buffer(NamedTuple):
    call: Call
    module: nn.Module
    name: str
    before: Tensor

    @property
    def now(self) -> Tensor:
        tensor: Tensor = internals.buffers_of(self.module)[self.name]
        return tensor

    @property
    def key(self) -> tuple[int, str]:
        return id(self.module), self.name

    @property
    def is_running_statistic(self) -> bool:
        """Evaluation will read it, so it is harmful at once. Another buffer may be a mask or a mere statistic."""
        return isinstance(self.module, internals.NormWithRunningStatistics)

    @property
    def just_got_nan(self) -> bool:
        return measure.has_nan(self.now) and not measure.has_nan(self.before)

    def program(self, tape: Tape) -> Program:
        return Program(with_ancestors([self.call]), read_goal=lambda: [self.now]).add_preparation(tape.recent_calls)


def copied_buffers(calls: Iterable[Call]) -> list[Buffer]:
    """Each as it was before the first of these calls."""
    found: dict[tuple[int, str], Buffer] = {}
    for call in calls:
        for reference, name, before in call.modules.buffers if call.modules is not None else ():
            module = reference()
            if module is not None and internals.buffers_of(module)[name] is not None:
                found.setdefault((id(module), name), Buffer(call, module, name, before))
    return list(found.values())
