"""Rules for a bad value that an op of the step made from finite operands."""

from __future__ import annotations

from typing import Callable, NamedTuple, Optional

from ...trace.failure_kinds import Failure, Kind, turns_infinity_into_nan
from ...trace.graph import LARGEST_IN_8_BITS, SIXTEEN_BIT, Op
from ...trace.origin import Origin, corrupted_a_kept_result, is_a_lone_number, rests_on_earlier_work
from ..facts import FINITE, LIKELY, NONFINITE, POSSIBLE, PROVEN, RESET_STATE, WITHOUT_SAMPLES, Facts, Verdict
from .common import divergence, has_diverged, in_samples, unknown

_DOMAIN_ERRORS = Kind.SINGULAR, Kind.MASKED, Kind.WRITTEN


class _Event(NamedTuple):
    origin: Origin
    op: Op
    failure: Failure

    def __str__(self) -> str:
        in_derivative = self.op.forward is not None and self.failure.kind is not Kind.SINGULAR
        return f"{'the derivative of ' * in_derivative}{self.op.subject.name} {self.failure.phrase}"


_OpRule = Callable[[Facts, _Event], Optional[Verdict]]


def _on_failed_op(rule: _OpRule) -> Callable[[Facts], Verdict | None]:
    def test(facts: Facts) -> Verdict | None:
        if facts.origin is None or facts.origin.op is None or facts.failure is None:
            return None
        return rule(facts, _Event(facts.origin, facts.origin.op, facts.failure))

    return test


@_on_failed_op
def uninitialised_memory(facts: Facts, event: _Event) -> Verdict | None:
    if event.failure.kind is not Kind.UNINITIALISED:
        return None
    return Verdict("state", PROVEN if facts.outcome(RESET_STATE) == FINITE else LIKELY, f"{event}.")


@_on_failed_op
def invalid_state(facts: Facts, event: _Event) -> Verdict | None:
    if (state := event.failure.bad_state) is None:
        return None
    held = f"{state.role.value} {state.name}".strip()
    return Verdict("state", LIKELY, f"The {held} was invalid before this step began: {event}.")


@_on_failed_op
def blow_up(facts: Facts, event: _Event) -> Verdict | None:
    is_blow_up = event.failure.uses_weights and has_diverged(facts, event.failure)
    return divergence(facts, LIKELY, str(event)) if is_blow_up else None


@_on_failed_op
def outliers(facts: Facts, event: _Event) -> Verdict | None:
    are_to_blame = facts.outcome(WITHOUT_SAMPLES) == FINITE and facts.samples == facts.batch.outliers
    if not are_to_blame or event.failure.kind is Kind.SINGULAR:
        return None
    return Verdict("data", LIKELY, f"The batch has values far larger than the rest{in_samples(facts)}, and {event}.")


@_on_failed_op
def narrow_dtype(facts: Facts, event: _Event) -> Verdict | None:
    if not facts.curing_dtype:
        return None
    dtype = event.origin.value.dtype
    # A formula that fails in float32 can as well be called unstable.
    is_clear = dtype in SIXTEEN_BIT and facts.growth.is_flat and not facts.is_cured_in_part
    what = "The part of the step that fitted in memory" if facts.is_cured_in_part else "The same step"
    summary = f"{event}. {what} is finite in {facts.curing_dtype}, so {dtype} lacks the range or precision for it."
    return Verdict("precision", PROVEN if is_clear else LIKELY, summary)


@_on_failed_op
def float8(facts: Facts, event: _Event) -> Verdict | None:
    if event.failure.kind is not Kind.OVERFLOW or event.origin.value.dtype not in LARGEST_IN_8_BITS:
        return None
    return Verdict("precision", POSSIBLE, f"{event}. No wider dtype could be tried in its place.")


@_on_failed_op
def padding(facts: Facts, event: _Event) -> Verdict | None:
    if not facts.fails_only_together:
        return None
    summary = (
        f"{event}. Each record is fine by itself: the fault comes from the padding that the collate function puts in."
    )
    return Verdict("math", LIKELY, summary)


@_on_failed_op
def random_operand(facts: Facts, event: _Event) -> Verdict | None:
    if facts.draw is None or not facts.draw.is_noise:
        return None
    summary = f"{event}. That comes from random numbers drawn at {facts.draw.site}, whatever the samples are."
    return Verdict("math", LIKELY if facts.outcome("float64") == NONFINITE else POSSIBLE, summary)


def _is_of_the_batch(facts: Facts, event: _Event) -> bool:
    """The operand is degenerate whatever the weights are, and only in a few samples."""
    origin, op, failure = event
    if failure.kind is Kind.WRITTEN:
        return op.prepares_batch and not turns_infinity_into_nan(op, origin.value)
    if failure.uses_weights or not failure.uses_batch or op.phase != "forward":
        return False
    if corrupted_a_kept_result(origin, facts.batch.size):
        return False
    if facts.outcome(WITHOUT_SAMPLES) == FINITE:
        return len(facts.samples or facts.records) <= max(1, facts.batch.size // 2)
    # No test could single out samples. Ordinary inputs would break most rows; a count that is 0 has just one.
    rows = origin.value.shape[0] if origin.value.shape else 1
    is_rare = len(op.broken_rows) <= max(1, rows // 2) or all(value.size == 1 for value in failure.operands)
    return is_rare or (op.prepares_batch and not facts.is_in_loss and any(facts.batch.nonfinite.values()))


@_on_failed_op
def singular_setting(facts: Facts, event: _Event) -> Verdict | None:
    may_be_a_samples = facts.batch.size == 1 or facts.is_in_loop or facts.outcome(WITHOUT_SAMPLES) == FINITE
    is_setting = event.failure.kind is Kind.SINGULAR and not may_be_a_samples
    if not (is_setting and _is_of_the_batch(facts, event) and is_a_lone_number(event.failure.operands)):
        return None
    summary = (
        f"{event}. That operand is one number for the whole batch, as a temperature or a schedule's entry is. "
        "If it was computed from the data, the data may be at fault."
    )
    return Verdict("math", POSSIBLE, summary)


@_on_failed_op
def lone_sample(facts: Facts, event: _Event) -> Verdict | None:
    if facts.is_spread_of_a_lone_sample and _is_of_the_batch(facts, event):
        return Verdict("data", LIKELY, f"The batch has only one sample, and {event}.")
    return None


@_on_failed_op
def degenerate_batch(facts: Facts, event: _Event) -> Verdict | None:
    if not _is_of_the_batch(facts, event):
        return None
    summary = f"The batch is degenerate{in_samples(facts)}, whatever the weights are: {event}."
    if event.failure.kind is Kind.WRITTEN:
        summary = f"The script wrote a value that is not finite into its data{in_samples(facts)}: {event}."
    if facts.draw is not None:
        source = f"That comes from random numbers drawn at {facts.draw.site}."
        return Verdict("data", POSSIBLE, f"{summary} {source} Unless they are your data, the formula is at fault.")
    # With every sample hit and no finite step before, the formula is as much a suspect as the batch.
    is_untested = facts.batch.size > 1 and len(facts.samples or ()) == facts.batch.size and not facts.symptom.step
    return Verdict("data", POSSIBLE if is_untested or facts.outcome(WITHOUT_SAMPLES) == NONFINITE else LIKELY, summary)


@_on_failed_op
def unconfirmed_singularity(facts: Facts, event: _Event) -> Verdict | None:
    origin, op, failure = event
    if failure.kind not in _DOMAIN_ERRORS:
        return None
    if facts.outcome("float64") != NONFINITE:
        doubt = "Whether a wider dtype cures it was not checked."
    elif op.prepares_batch and rests_on_earlier_work(origin):
        doubt = "Its operand comes from earlier work, which could not be tried in a wider dtype."
    elif failure.kind is Kind.SINGULAR and op.kind == "div" and not failure.operands:
        doubt = "The divisor is a Python number. If it counts something in the batch, this batch has none."
    else:
        return None
    return Verdict("math", POSSIBLE, f"{event}. {doubt}")


@_on_failed_op
def singularity(facts: Facts, event: _Event) -> Verdict | None:
    if event.failure.kind not in _DOMAIN_ERRORS:
        return None
    is_clear = event.failure.kind is Kind.SINGULAR and event.failure.uses_weights and facts.growth.is_flat
    return Verdict("math", PROVEN if is_clear else LIKELY, f"{event}. A wider dtype does not help.")


@_on_failed_op
def no_dtype_cures(facts: Facts, event: _Event) -> Verdict | None:
    if facts.outcome("float64") != NONFINITE:
        return None
    return Verdict("math", POSSIBLE, f"{event}. float64 fails too, and the history shows no clear blow-up.")


@_on_failed_op
def no_evidence(facts: Facts, event: _Event) -> Verdict | None:
    return unknown(f"{event}, and the experiments that would say why could not be run.")
