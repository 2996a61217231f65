"""The rules for `distributed`: every replica was sound before a collective or a copy, and not after it."""

from __future__ import annotations

from ..facts import (
    COLLECTIVE,
    COMM_HOOK,
    FINITE,
    LIKELY,
    NONFINITE,
    ONE_DEVICE,
    OWN_GRADIENTS,
    POSSIBLE,
    PROVEN,
    REPLAY,
    Facts,
    Fix,
    Verdict,
)
from ..faulty_rank import REDUCTION, UNPLACED, FaultyRank, listed

_LINK_CURES = (
    "Turn IOMMU and PCIe ACS off in the BIOS, and update the driver. Each is known to spoil copies between cards.",
    "Test the links with `whynan burn`; under torchrun it tests the all-reduce too.",
)


def blame_link(facts: Facts) -> Verdict | None:
    faulty_rank = facts.faulty_rank
    if faulty_rank is not None and faulty_rank.kind == REDUCTION:
        return _of_reduction(facts, faulty_rank)
    if faulty_rank is not None and faulty_rank.kind == UNPLACED:
        if faulty_rank.faulty:
            return Verdict(
                "unknown", POSSIBLE, f"The step was bad on {listed(faulty_rank.faulty)}, which was out of reach."
            )
        summary = "The ranks exchange values inside this step, and none was shown to fail without the others."
        return Verdict(
            "unknown", POSSIBLE, "Too few ranks answered to tell where it began." if faulty_rank.unheard else summary
        )
    link = facts.bad_link
    if link is None or facts.outcome(ONE_DEVICE) == NONFINITE:
        return None
    seen = f"A copy to {link.op.device} arrived damaged in {link.broken} of {link.runs} tries ({link.detail})."
    if facts.outcome(ONE_DEVICE) == FINITE:
        return Verdict("distributed", PROVEN, f"{seen} On one device, the same step is sound.")
    return Verdict("distributed", LIKELY, seen)


def _of_reduction(facts: Facts, faulty_rank: FaultyRank) -> Verdict:
    is_established = faulty_rank.measured and not faulty_rank.unheard
    name, confidence = facts.reduction, PROVEN if is_established else LIKELY
    if is_established:
        seen = f"Every rank's own gradients were sound going into the {name}, and its result was not."
    else:
        seen = f"The result of the {name} was not sound, and no rank was found whose own gradients were bad."
    if facts.outcome(COLLECTIVE) == NONFINITE:
        return Verdict("distributed", confidence, f"{seen} Known values arrive damaged too: the transfer is at fault.")
    if facts.outcome(COMM_HOOK) == NONFINITE:
        summary = f"{seen} Known values are damaged on their way through the comm hook, and whole in a plain {name}."
        return Verdict("distributed", confidence, summary)
    if facts.outcome(OWN_GRADIENTS) == NONFINITE and facts.outcome(COLLECTIVE) == FINITE:
        where = "comm hook" if facts.outcome(COMM_HOOK) == FINITE else "reduction"
        summary = f"{seen} Small known values arrive whole, and gradients of this size overflow in the {where}."
        return Verdict("distributed", confidence, summary)
    if is_established:
        why = "did not show the fault again" if facts.outcome(COLLECTIVE) == FINITE else "was not run"
        return Verdict("distributed", LIKELY, f"{seen} A test with known values {why}.")
    gap = (
        f"Nothing was heard from {listed(faulty_rank.unheard)}"
        if faulty_rank.unheard
        else "They could not all be measured"
    )
    return Verdict("unknown", POSSIBLE, f"{seen} {gap}.")


def link_fixes(facts: Facts) -> list[Fix]:
    if facts.faulty_rank is None or facts.faulty_rank.kind != REDUCTION:
        return [Fix(cure) for cure in _LINK_CURES]
    fixes = []
    through_hook = facts.outcome(COMM_HOOK) == NONFINITE or facts.outcome(OWN_GRADIENTS) == NONFINITE
    if facts.outcome("without_hook") == FINITE and through_hook and facts.outcome(COLLECTIVE) == FINITE:
        fixes.append(Fix("Reduce the gradients without the comm hook.", tried=True, verified=True))
    if facts.outcome(OWN_GRADIENTS) == NONFINITE and NONFINITE not in map(facts.outcome, (COLLECTIVE, COMM_HOOK)):
        return [*fixes, Fix("Reduce in bfloat16 or float32, or scale the loss down.")]
    if facts.outcome(REPLAY) == FINITE:
        fixes.append(Fix("Train on one device until the link is repaired.", tried=True, verified=True))
    return [*fixes, Fix("Avoid direct copies between cards.", "NCCL_P2P_DISABLE=1"), *map(Fix, _LINK_CURES)]


def remarks_on_ranks(facts: Facts) -> list[str]:
    faulty_rank, remarks = facts.faulty_rank, []
    if faulty_rank is not None and len(faulty_rank.faulty) > 1:
        whose = "every rank" if len(faulty_rank.faulty) == faulty_rank.size else listed(faulty_rank.faulty)
        remarks.append(
            f"The step was bad on {whose}, before any exchange. This is the view of rank {faulty_rank.lead_rank}."
        )
    if faulty_rank is not None and faulty_rank.unheard and faulty_rank.faulty:
        remarks.append(f"Nothing was heard from {listed(faulty_rank.unheard)}.")
    if facts.thin_shard is not None:
        replica, samples = facts.thin_shard
        remarks.append(f"Replica {replica} got {'one sample' if samples else 'no samples'} of this batch.")
    return remarks
