"""Rules for what is wrong with the set-up, or shows elsewhere than in a training step."""

from __future__ import annotations

from ...detect.symptom import DOMAIN_ERROR, MISMATCH, SAVED_COPY
from ..facts import FINITE, LIKELY, POSSIBLE, PROVEN, STANDARDISED, Facts, Verdict


def saved_copy(facts: Facts) -> Verdict | None:
    if facts.symptom.kind != SAVED_COPY:
        return None
    summary = (
        f"A copy of the model that no optimizer trains, such as a moving average, is broken: {facts.symptom.what}."
    )
    return Verdict("state", LIKELY, f"{summary} The trained weights are finite.")


def domain_error(facts: Facts) -> Verdict | None:
    return Verdict("math", LIKELY, f"{facts.symptom.what}.") if facts.symptom.kind == DOMAIN_ERROR else None


def silent_fault(facts: Facts) -> Verdict | None:
    if facts.symptom.kind != MISMATCH:
        return None
    summary = (
        f"The step was finite and wrong: {facts.symptom.what}. Earlier steps came out the same when computed again."
    )
    return Verdict("hardware", LIKELY if facts.is_device_suspect else POSSIBLE, summary)


def unscaled_inputs(facts: Facts) -> Verdict | None:
    if facts.outcome(STANDARDISED) != FINITE or facts.origin is None or facts.origin.op is None or not facts.failure:
        return None
    event = f"{facts.origin.op.subject.name} {facts.failure.phrase}"
    return Verdict(
        "data", PROVEN, f"The inputs are unscaled, and so {event}. With them standardised, the step is fine."
    )
