"""When to go back to a snapshot, how far, and what to change so that the blow-up does not return."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from ..diagnose import onset
from ..diagnose.facts import Facts
from ..diagnose.onset_fixes import rate_remedy
from ..record.snapshots import Snapshot, Snapshots
from ..replay.changes import Rerun

MOST_ROLLBACKS = 4
_UNTRIED_DIVISOR = 4
# A blow-up within so many updates of a rollback is the same one again.
_RETURNS_WITHIN = 300
_PASSING = onset.BATCH, onset.BUFFER, onset.UNREPEATED


class Rollback(NamedTuple):
    snapshot: Snapshot
    # The remedy that limits the learning rate from now on.
    rate: dict[str, Any] | None


def choose(facts: Facts, snapshots: Snapshots, earlier_at: list[int]) -> Rollback | str:
    """Or why not. `earlier_at` has the updates at which the run was rolled back before."""
    found, now = facts.onset, facts.symptom.updates
    returns = sum(now - updates <= _RETURNS_WITHIN for updates in earlier_at)
    if returns >= MOST_ROLLBACKS:
        return f"it blew up again after {returns} rollbacks"
    snapshot = snapshots.before(found.step, further=max(0, returns - 1)) if found else None
    if found is None or snapshot is None:
        return "no snapshot is from before the blow-up"
    if found.trigger in _PASSING and returns < 2:
        return Rollback(snapshot, None)
    cure = next((each for each in facts.cures if each.highest_rate is not None), None)
    rate = max((*facts.set_up.rates, found.rate or 0.0)) if facts.set_up.rates else 0.0
    if cure is None and (facts.cures or rate <= 0) and found.trigger not in _PASSING:
        return "the script has to change, and a rollback alone would lead to the same end"
    cure = cure or replace(Rerun(snapshot, found.step, 0), highest_rate=float(f"{rate / _UNTRIED_DIVISOR:.1g}"))
    return Rollback(snapshot, rate_remedy(facts, cure) if rate > 0 or cure.highest_rate else None)
