"""Rules on several ranks or replicas: each was finite before a collective or a copy, and not after it."""

from __future__ import annotations

from ..facts import (
    COLLECTIVE,
    COMM_HOOK,
    FINITE,
    LIKELY,
    NONFINITE,
    ONE_DEVICE,
    OWN_GRADIENTS,
    PROVEN,
    Facts,
    Verdict,
)
from ..faulty_rank import REDUCTION, UNPLACED, listed
from .common import unknown


def _is_reduction(facts: Facts) -> bool:
    return facts.faulty_rank is not None and facts.faulty_rank.kind == REDUCTION


def _all_were_measured(facts: Facts) -> bool:
    return facts.faulty_rank is not None and facts.faulty_rank.measured and not facts.faulty_rank.unheard


def _seen(facts: Facts) -> str:
    if _all_were_measured(facts):
        return f"Every rank's own gradients were fine going into the {facts.reduction}, and its result was not."
    return f"The result of the {facts.reduction} was bad, and no rank was found whose own gradients were bad."


def _if_broken(facts: Facts, experiment: str, meaning: str) -> Verdict | None:
    if not _is_reduction(facts) or facts.outcome(experiment) != NONFINITE:
        return None
    return Verdict("distributed", PROVEN if _all_were_measured(facts) else LIKELY, f"{_seen(facts)} {meaning}")


def damaged_collective(facts: Facts) -> Verdict | None:
    return _if_broken(facts, COLLECTIVE, "Known values arrive damaged too: the transfer is at fault.")


def damaged_in_comm_hook(facts: Facts) -> Verdict | None:
    meaning = f"Known values are damaged on their way through the comm hook, and intact in a plain {facts.reduction}."
    return _if_broken(facts, COMM_HOOK, meaning)


def overflow_in_reduction(facts: Facts) -> Verdict | None:
    where = "comm hook" if facts.outcome(COMM_HOOK) == FINITE else "reduction"
    meaning = f"Small known values arrive intact, and gradients of this size overflow in the {where}."
    return _if_broken(facts, OWN_GRADIENTS, meaning) if facts.outcome(COLLECTIVE) == FINITE else None


def bad_reduction(facts: Facts) -> Verdict | None:
    if not (_is_reduction(facts) and _all_were_measured(facts)):
        return None
    why = "did not show the fault again" if facts.outcome(COLLECTIVE) == FINITE else "was not run"
    return Verdict("distributed", LIKELY, f"{_seen(facts)} A test with known values {why}.")


def unmeasured_reduction(facts: Facts) -> Verdict | None:
    if facts.faulty_rank is None or not _is_reduction(facts):
        return None
    unheard = facts.faulty_rank.unheard
    gap = f"Nothing was heard from {listed(unheard)}" if unheard else "They could not all be measured"
    return unknown(f"{_seen(facts)} {gap}.")


def no_rank_to_blame(facts: Facts) -> Verdict | None:
    ranks = facts.faulty_rank
    if ranks is None or ranks.kind != UNPLACED:
        return None
    if ranks.faulty:
        return unknown(f"The step was bad on {listed(ranks.faulty)}, which could not be reached.")
    if ranks.unheard:
        return unknown("Too few ranks answered to tell where it began.")
    return unknown("The ranks exchange values inside this step, and none was shown to fail without the others.")


def bad_link(facts: Facts) -> Verdict | None:
    link = facts.bad_link
    if link is None or facts.outcome(ONE_DEVICE) == NONFINITE:
        return None
    seen = f"A copy to {link.op.device} arrived damaged in {link.broken} of {link.runs} tries ({link.detail})."
    if facts.outcome(ONE_DEVICE) == FINITE:
        return Verdict("distributed", PROVEN, f"{seen} On one device, the same step is fine.")
    return Verdict("distributed", LIKELY, seen)
