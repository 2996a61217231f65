"""Rules for a value that was already bad when the step read it: a batch, a weight, a buffer or a constant."""

from __future__ import annotations

from typing import Callable, Optional

from ...trace.graph import Input, Role, Value
from ..facts import FINITE, LIKELY, NONFINITE, POSSIBLE, PROVEN, RESET_STATE, WITHOUT_SAMPLES, Facts, Verdict
from .common import divergence, has_diverged, in_samples, unknown

_InputRule = Callable[[Facts, Input, Value], Optional[Verdict]]


def _on_bad_input(rule: _InputRule) -> Callable[[Facts], Verdict | None]:
    def test(facts: Facts) -> Verdict | None:
        if facts.origin is None or facts.failure is not None:
            return None
        return rule(facts, facts.origin.given or Input(Role.CONSTANT), facts.origin.value)

    return test


def _bad(value: Value) -> str:
    return "NaN" if value.nan else "Inf"


@_on_bad_input
def diverged(facts: Facts, given: Input, value: Value) -> Verdict | None:
    if not has_diverged(facts, None):
        return None
    if given.role is Role.UNTRACED or (given.role is Role.BATCH and given.computed_at is not None):
        confidence = LIKELY if given.role is Role.UNTRACED else POSSIBLE
        return divergence(facts, confidence, f"an input computed earlier held {_bad(value)}")
    if given.role in (Role.BATCH, Role.CONSTANT) or given.is_garbage or given.bad_from_start:
        return None
    return divergence(facts, LIKELY, f"the {given.role.value} {given.name} held {_bad(value)}")


@_on_bad_input
def computed_batch(facts: Facts, given: Input, value: Value) -> Verdict | None:
    if given.role is not Role.BATCH or given.computed_at is None:
        return None
    summary = (
        f"The {_bad(value)} came in with the batch{in_samples(facts)}. But that input was computed from the output of "
        f"a model, at {given.computed_at}, too long ago to repeat. The fault may lie in that work, not in the data."
    )
    return Verdict("data", POSSIBLE, summary)


@_on_bad_input
def bad_batch(facts: Facts, given: Input, value: Value) -> Verdict | None:
    if given.role is not Role.BATCH:
        return None
    if facts.fails_only_together:
        summary = f"The {_bad(value)} is padding that the collate function puts in. Each record is fine by itself."
        return Verdict("data", LIKELY, summary, "data.padding")
    confidence = PROVEN if facts.outcome(WITHOUT_SAMPLES) == FINITE else LIKELY
    return Verdict("data", confidence, f"The {_bad(value)} came in with the batch{in_samples(facts)}.")


@_on_bad_input
def hidden_writer(facts: Facts, given: Input, value: Value) -> Verdict | None:
    if not given.is_raw or has_diverged(facts, None):
        return None
    return unknown(f"The {_bad(value)} was written by code that whynan cannot see into, such as Triton's or NumPy's.")


@_on_bad_input
def earlier_work(facts: Facts, given: Input, value: Value) -> Verdict | None:
    if given.role is not Role.UNTRACED:
        return None
    summary = f"An input already held {_bad(value)}. It was computed earlier, by work that the replay could not repeat."
    return unknown(summary + f" It came by way of {given.computed_at}." * bool(given.computed_at))


@_on_bad_input
def bad_constant(facts: Facts, given: Input, value: Value) -> Verdict | None:
    if given.role is not Role.CONSTANT or value.size != 1:
        return None
    return unknown(f"The {_bad(value)} is a single constant of the step, written in its code or computed before it.")


@_on_bad_input
def bad_attribute(facts: Facts, given: Input, value: Value) -> Verdict | None:
    if given.role is not Role.CONSTANT:
        return None
    summary = (
        f"A tensor that is neither a weight nor an argument of the model held {_bad(value)} when the step was "
        "replayed. If it is data that the model reads by itself, the data is at fault. "
        "If the model writes it, this very step may have corrupted it."
    )
    return Verdict("state", POSSIBLE, summary)


@_on_bad_input
def uninitialised_weight(facts: Facts, given: Input, value: Value) -> Verdict | None:
    if not given.is_garbage:
        return None
    summary = (
        f"The weight {given.name} held values as large as {value.magnitude:.3g}, and such values were there "
        "before training began. Memory that was never initialised looks like that."
    )
    return Verdict("state", LIKELY if facts.outcome(RESET_STATE) == FINITE else POSSIBLE, summary)


@_on_bad_input
def fails_when_reset(facts: Facts, given: Input, value: Value) -> Verdict | None:
    if facts.outcome(RESET_STATE) != NONFINITE or given.written_by or facts.symptom.phase == "update":
        return None
    summary = (
        f"The {given.role.value} {given.name} held {_bad(value)} when the step was replayed. But the step fails from "
        "finite values too, so it has another fault, which may be what corrupted that."
    )
    return Verdict("state", POSSIBLE, summary)


@_on_bad_input
def bad_state(facts: Facts, given: Input, value: Value) -> Verdict | None:
    was_infinite = given.bad_from_start and facts.symptom.updates and value.nan  # an update turns -inf into NaN
    held = "holds NaN, and was not finite" if was_infinite else f"held {_bad(value)}"
    when = "before training began" if given.bad_from_start else "before this step began"
    is_cured = facts.outcome(RESET_STATE) == FINITE and given.bad_from_start
    writer = f"; it was last written by {given.written_by}" if given.written_by else ""
    others = [name for name in facts.bad_state if name != given.name] if given.bad_from_start else []
    rest = f" So did {len(others)} more: {', '.join(others[:8])}{', ...' * (len(others) > 8)}." * bool(others)
    summary = f"The {given.role.value} {given.name} {held} {when}{writer}.{rest}"
    return Verdict("state", PROVEN if is_cured else LIKELY, summary)
