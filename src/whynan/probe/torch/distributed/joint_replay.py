"""A rank's part in the lead rank's replays, and which of the ranks that share a batch made the first bad value."""

from __future__ import annotations

import contextlib
from typing import Any

from ...core.base.errors import NotRun
from ...core.distributed.lockstep import END, Lockstep
from ...core.trace.graph import Trace
from ...core.trace.origin import find_origin
from ..base import engines
from ..diagnose.recorded_step import TorchRecordedStep
from ..replay.other_ranks import PAUSE, REPLAY, OtherRanks

_TRACED = {"kind": "traced"}


def serve(recorded: TorchRecordedStep, lockstep: Lockstep) -> Any:
    """Until the lead rank ends it. Returns that rank's last word."""
    while (command := lockstep.peek())["kind"] != END:
        others = _joined(recorded, lockstep, leads=False)
        if others is None:
            lockstep.answer(False)
        elif command["kind"] != REPLAY:
            others.serve(command)
        elif lockstep.answer(True):
            _replay_along(recorded, lockstep, command["what"])
    lockstep.skip()
    return command["what"]


def _replay_along(recorded: TorchRecordedStep, lockstep: Lockstep, change: dict[str, Any]) -> None:
    trace = None
    with contextlib.suppress(NotRun):
        trace = recorded.follow(change, is_traced=change == _TRACED)
    if change == _TRACED:
        lockstep.report(trace and _first_harm(trace))


def lead(recorded: TorchRecordedStep, lockstep: Lockstep) -> None:
    if recorded.is_split:
        _joined(recorded, lockstep, leads=True)


def first_to_fail(recorded: TorchRecordedStep, lockstep: Lockstep) -> list[int]:
    """Among this rank and its partners. Empty if it has none, or if they cannot tell."""
    others = _joined(recorded, lockstep, leads=True) if recorded.is_split else None
    if others is None or not others.partners or not lockstep.reaches(others.partners):
        return []
    try:
        others.change = _TRACED
        found = {lockstep.rank: _first_harm(recorded.trace_once())}
    except NotRun:
        return []
    finally:
        others.change = {}
    with contextlib.suppress(NotRun):  # a partner that still awaits a collective gives up at this
        lockstep.propose(PAUSE, None, others.partners)
    found.update((rank, lockstep.report_of(rank)) for rank in others.partners if rank != lockstep.rank)
    earliest = min((each for each in found.values() if each is not None), default=None)
    return sorted(rank for rank, each in found.items() if each is not None and each == earliest)


def _joined(recorded: TorchRecordedStep, lockstep: Lockstep, leads: bool) -> OtherRanks | None:
    try:
        others = recorded.other_ranks
    except NotRun:
        return None
    others.lockstep, others.leads = lockstep, leads
    return others


def _first_harm(trace: Trace) -> int | None:
    """How many exchanges came before it. None if it came by one."""
    op = find_origin(trace.symptom).op if trace.symptom else None
    exchanges = [each.index for each in trace.ops if each.kernel.startswith(engines.FUNCTIONAL_COLLECTIVES)]
    if op is None or (op.index in exchanges and op.makes_new_harm):
        return None
    return sum(index < op.index for index in exchanges)
