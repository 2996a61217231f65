"""The part of a `RecordedStep` that replays a step with a check on every op. The adapter supplies the checks."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, Callable, ClassVar, Generic, TypeVar

from ..trace.graph import Op
from . import op_checks
from .results import Audit

IsolatedOp = TypeVar("IsolatedOp")
Result = TypeVar("Result")


class Found(BaseException):
    """A check raises it to end the replay at the first op that is at fault."""

    def __init__(self, op: Op, isolated: Any) -> None:
        self.op, self.isolated = op, isolated


class CheckedReplays(ABC, Generic[IsolatedOp, Result]):
    # The check against the CPU, and that against further runs of the op, whose first argument is their number.
    auditor: ClassVar[type[op_checks.AuditSchedule]]
    run_again: ClassVar[Callable[..., None]]

    def __init__(self) -> None:
        self.deadline = math.inf
        self._isolated_ops: dict[Op, IsolatedOp] = {}
        # An op whose result is wrong, though it may be finite. A fix has to put that right too.
        self._wrong_op: Op | None = None

    @abstractmethod
    def _replay_with(self, check: Any, change: Any) -> Result:
        """Either may be None."""

    def audit(self, seconds: float) -> Audit:
        auditor = self.auditor(seconds)
        self._wrong_op, _ = self._inspect(auditor)
        return Audit(auditor.checked, tuple(auditor.unchecked), self._wrong_op)

    def find_flaky_op(self, seconds: float, most_replays: int) -> tuple[Op | None, int]:
        run_again = type(self).run_again
        return op_checks.find_flaky_op(lambda times: self._inspect(partial(run_again, times))[0], seconds, most_replays)

    def _inspect(self, check: Any, change: Any = None) -> tuple[Op | None, Result | None]:
        try:
            return None, self._replay_with(check, change)
        except Found as found:
            self._isolated_ops[found.op] = found.isolated
            return found.op, None

    def _with_other_kernels(self, change: Any) -> Result | None:
        """None if the op that the audit found wrong still is."""
        wrong = self._wrong_op
        return self._inspect(wrong and self.auditor(self.deadline - time.monotonic(), wrong.name), change)[1]
