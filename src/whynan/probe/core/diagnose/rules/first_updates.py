"""The rule for a run that its first updates blew up."""

from __future__ import annotations

import math

from ...trace.failure_kinds import Kind
from ...trace.graph import LARGEST
from ..facts import LIKELY, LOWER_RATE, NONFINITE, POSSIBLE, Facts, Verdict
from .common import divergence

_MOST_UPDATES = 10
# How many times the first loss counts as a leap: with a lower rate to confirm it, and without.
_LEAP, _VAST_LEAP = 100, 1e5


def _leap(facts: Facts) -> float:
    """The loss over the first loss. One that stays ordinary in a wider dtype shows an unstable formula, and no leap."""
    failure, loss = facts.failure, facts.growth.loss
    if not (0 < facts.symptom.updates <= _MOST_UPDATES and failure and failure.uses_weights and loss.before):
        return 0.0
    if failure.kind is Kind.OVERFLOW and _overflows_float64(facts):
        return math.inf
    seen = (abs(each) for each in (facts.wide_loss, facts.symptom.loss, loss.now) if each and math.isfinite(each))
    # A loss can begin near zero by chance.
    return max(seen, default=0.0) / max(abs(loss.before), 1.0)


def _overflows_float64(facts: Facts) -> bool:
    op = facts.origin.op if facts.origin else None
    exponent = op.inputs[0].high if op is not None and op.kind in ("exp", "expm1") else 0.0
    return facts.outcome("float64") == NONFINITE or exponent > math.log(LARGEST["float64"])


def is_suspected(facts: Facts) -> bool:
    """With no wider dtype to measure the loss in, an overflow after a large move of the weights has to do."""
    failure, is_young = facts.failure, 0 < facts.symptom.updates <= _MOST_UPDATES
    is_overflow = failure is not None and failure.kind is Kind.OVERFLOW and failure.uses_weights
    is_unmeasured = is_young and is_overflow and not facts.curing_dtype and facts.growth.weights_grew
    return is_unmeasured or _leap(facts) >= _LEAP


def blown_up_at_once(facts: Facts) -> Verdict | None:
    op, growth, updates = facts.origin.op if facts.origin else None, facts.growth, facts.symptom.updates
    if op is None or facts.failure is None:
        return None
    if growth.is_cured_by_lower_rate:
        confidence = LIKELY if _leap(facts) >= _LEAP else POSSIBLE
        proof = "From the same first weights, a lower learning rate trains."
    elif growth.weights_grew and _leap(facts) >= _VAST_LEAP and facts.outcome(LOWER_RATE) != NONFINITE:
        confidence, proof = POSSIBLE, "No experiment could confirm that a lower learning rate cures it."
    else:
        return None
    when = "The first update" if updates == 1 else f"The first {updates} updates"
    event = f"{op.subject.name} {facts.failure.phrase}"
    if facts.unexplained_spike:
        return divergence(facts, confidence, event)
    moved = f" ({growth.describe()})" * bool(growth.describe())
    return Verdict("divergence", confidence, f"{when} blew the training up{moved}, and {event}. {proof}")
