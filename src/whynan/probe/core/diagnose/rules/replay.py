"""Rules for a step whose replay did not show where the bad value began."""

from __future__ import annotations

from ..facts import CPU, FINITE, NONFINITE, NOT_RUN, POSSIBLE, REPLAY, TRACE, Facts, Verdict
from .common import divergence, has_diverged, unknown


def _has_no_origin(facts: Facts) -> bool:
    return facts.origin is None or bool(facts.device and facts.outcome(REPLAY) == facts.outcome(CPU) == FINITE)


def _was_repeated(facts: Facts) -> bool:
    return facts.outcome(REPLAY) != NOT_RUN and not facts.symptom.approximate


def _seen(facts: Facts) -> str:
    return facts.symptom.what[:1].upper() + facts.symptom.what[1:]


def untraced_divergence(facts: Facts) -> Verdict | None:
    may_fail_again = not _was_repeated(facts) or facts.outcome(REPLAY) == NONFINITE
    if _has_no_origin(facts) and may_fail_again and facts.growth.is_divergence(at_singularity=True):
        return divergence(facts, POSSIBLE, facts.symptom.what)
    return None


def not_replayed(facts: Facts) -> Verdict | None:
    if _has_no_origin(facts) and not _was_repeated(facts):
        return unknown(f"{_seen(facts)}, and the step could not be repeated to find out why.")
    return None


def accumulated_gradients(facts: Facts) -> Verdict | None:
    if not (_has_no_origin(facts) and facts.outcome(REPLAY) == FINITE and facts.is_overflow_of_a_sum):
        return None
    norm = facts.growth.gradients.now * (facts.symptom.loss_scale or 1)
    summary = (
        "The pass alone is finite. It was added to the float16 gradients of earlier passes, whose norm was already "
        f"{norm:.3g}, and the sum held Inf. That sum could not be repeated."
    )
    return Verdict("precision", POSSIBLE, summary)


def finite_replay(facts: Facts) -> Verdict | None:
    if not (_has_no_origin(facts) and facts.outcome(REPLAY) == FINITE):
        return None
    return unknown(
        f"{_seen(facts)}, but the same step is finite when replayed. State that whynan does not record "
        "(a global, a private random generator) or a fault that comes and goes would both look like this."
    )


def not_traced(facts: Facts) -> Verdict | None:
    if not _has_no_origin(facts):
        return None
    if any(done.name == TRACE and done.outcome == NOT_RUN for done in facts.experiments):
        return unknown(f"{_seen(facts)}. A replay fails too, but it could not be followed op by op.")
    return unknown(
        f"{_seen(facts)}. A replay fails too, but not when its ops run one at a time. A race between streams or "
        "threads, or a read of uninitialised memory, would look like this."
    )


def another_fault(facts: Facts) -> Verdict | None:
    if not facts.replay_fails_sooner or has_diverged(facts, facts.failure):
        return None
    return unknown(
        f"{_seen(facts)}, under a finite loss. The replay's loss is not finite, so it shows "
        "another fault. Something that the model reads has changed since the forward pass, such as a counter."
    )


def outside_the_framework(facts: Facts) -> Verdict | None:
    if facts.origin is None or facts.origin.may_come_from is None or has_diverged(facts, None):
        return None
    return unknown(
        "The bad value came from NumPy or Python, which whynan cannot follow. Shortly before, a model had made one "
        f"from finite inputs, at {facts.origin.may_come_from}. It may be the same one, so the data is not blamed."
    )
