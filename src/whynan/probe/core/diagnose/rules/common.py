"""What several rules ask, and how they word it."""

from __future__ import annotations

from dataclasses import replace

from ...record.history import Change
from ...trace.failure_kinds import Failure, Kind
from ..facts import POSSIBLE, Facts, Verdict


def has_diverged(facts: Facts, failure: Failure | None) -> bool:
    growth = facts.growth
    if facts.wide_loss is not None and growth.weights.factor >= 3:
        growth = replace(growth, loss=Change(growth.loss.before, max(growth.loss.now, facts.wide_loss, key=abs)))
    return growth.is_divergence(at_singularity=failure is not None and failure.kind is Kind.SINGULAR)


def divergence(facts: Facts, confidence: str, event: str) -> Verdict:
    if facts.unexplained_spike:
        summary = f"Training blew up until {event}. But first, {facts.unexplained_spike}: the rate may not be to blame."
        return Verdict("unknown", POSSIBLE, summary, "unknown.spike-before-blow-up")
    return Verdict("divergence", confidence, f"Training blew up ({facts.growth.describe()}) until {event}.")


def unknown(summary: str) -> Verdict:
    return Verdict("unknown", POSSIBLE, summary)


def in_samples(facts: Facts) -> str:
    samples = facts.samples or []
    if facts.records and not samples:
        return f" in {len(facts.records)} of its {facts.batch.size} records"
    if len(samples) > 8:
        return f" in {len(samples)} of its {facts.batch.size} samples"
    return f" in sample{'s' * (len(samples) > 1)} {', '.join(map(str, samples))}" if samples else ""
