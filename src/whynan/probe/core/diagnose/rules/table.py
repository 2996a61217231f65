"""From recorded facts to a cause. The rules stand in order: the first that applies decides."""

from __future__ import annotations

from dataclasses import replace

from ...record.history import Change
from ...trace.failure_kinds import Failure, Kind, turns_infinity_into_nan
from ...trace.graph import LARGEST_IN_8_BITS, SIXTEEN_BIT, Input, Role
from ...trace.origin import Origin, corrupted_a_kept_result, is_a_lone_number, rests_on_earlier_work
from ..facts import (
    CPU,
    FINITE,
    LIKELY,
    NONFINITE,
    NOT_RUN,
    POSSIBLE,
    PROVEN,
    REPLAY,
    RESET_STATE,
    TRACE,
    WITHOUT_SAMPLES,
    Facts,
    Verdict,
)
from .device import blame_device
from .distributed import blame_link


def decide(facts: Facts) -> Verdict:
    origin = facts.origin
    verdict = blame_link(facts) or blame_device(facts, _diverged(facts, facts.failure))
    if verdict is not None:
        return verdict
    if facts.outcome(CPU) == FINITE and facts.outcome(REPLAY) == NONFINITE and not _is_marginal(facts):
        summary = f"The step fails on {facts.device} and is sound on the CPU, but no single op was found to be wrong."
        return Verdict("backend", POSSIBLE, summary)
    if origin is None or (facts.device and facts.outcome(REPLAY) == FINITE and facts.outcome(CPU) == FINITE):
        return _without_origin(facts)
    if facts.replay_fails_sooner and not _diverged(facts, facts.failure):
        summary = (
            f"{_capital(facts.symptom.what)}, under a finite loss. The replay's loss is not finite, so it shows "
            "another fault. Something that the model reads has changed since the forward pass, such as a counter."
        )
        return Verdict("unknown", POSSIBLE, summary)
    if origin.may_come_from is not None and not _diverged(facts, None):
        summary = (
            "The bad value came from NumPy or Python, which whynan cannot follow. Shortly before, a model had made "
            f"one from sound inputs, at {origin.may_come_from}. It may be the same one, so the data is not blamed."
        )
        return Verdict("unknown", POSSIBLE, summary)
    if facts.failure is None:
        verdict = _of_given_value(facts, origin, origin.given or Input(Role.CONSTANT))
    else:
        verdict = _of_computed_value(facts, origin, facts.failure)
    faithful = facts.outcome(REPLAY) == NONFINITE and not facts.symptom.approximate
    return replace(verdict, confidence=LIKELY) if verdict.confidence == PROVEN and not faithful else verdict


def _is_marginal(facts: Facts) -> bool:
    """The faulty op fails on the CPU too, given the same inputs. Rounding before it decides, not a wrong kernel."""
    return (
        facts.origin is None
        or (facts.op_check is not None and facts.op_check.cpu_sound is False)
        or facts.failure is None
    )


def _without_origin(facts: Facts) -> Verdict:
    seen = _capital(facts.symptom.what)
    replay = next((done for done in facts.experiments if done.name == REPLAY), None)
    if replay is None or replay.outcome == NOT_RUN or facts.symptom.approximate:
        if facts.growth.is_divergence(at_singularity=True):
            return _divergence(facts, POSSIBLE, facts.symptom.what)
        return Verdict("unknown", POSSIBLE, f"{seen}, and the step could not be repeated to find out why.")
    if replay.outcome == NONFINITE and facts.growth.is_divergence(at_singularity=True):
        return _divergence(facts, POSSIBLE, facts.symptom.what)
    if replay.outcome == FINITE and facts.is_overflow_of_a_sum:
        summary = (
            "The pass alone is finite. It was added to the float16 gradients of earlier passes, whose norm was already "
            f"{facts.growth.gradients.now:.3g}, and the sum held Inf. That sum could not be repeated."
        )
        return Verdict("precision", POSSIBLE, summary)
    if replay.outcome == FINITE:
        return Verdict(
            "unknown",
            POSSIBLE,
            f"{seen}, but the same step is finite when replayed. State that whynan does not record "
            "(a global, a private random generator) or a fault that comes and goes would both look like this.",
        )
    if any(done.name == TRACE and done.outcome == NOT_RUN for done in facts.experiments):
        return Verdict("unknown", POSSIBLE, f"{seen}. A replay fails too, but it could not be followed op by op.")
    return Verdict(
        "unknown",
        POSSIBLE,
        f"{seen}. A replay fails too, but not when its ops run one at a time. A race between streams or threads, "
        "or a read of uninitialised memory, would look like this.",
    )


def _of_given_value(facts: Facts, origin: Origin, given: Input) -> Verdict:
    bad = "NaN" if origin.value.nan else "Inf"
    if given.role is Role.BATCH and given.computed_at is not None:
        if _diverged(facts, None):
            return _divergence(facts, POSSIBLE, f"an input computed earlier held {bad}")
        summary = (
            f"The {bad} came in with the batch{_in_samples(facts)}. But that input was computed from the output of a "
            f"model, at {given.computed_at}, too long ago to repeat. The fault may lie in that work, not in the data."
        )
        return Verdict("data", POSSIBLE, summary)
    if given.role is Role.BATCH:
        confidence = PROVEN if facts.outcome(WITHOUT_SAMPLES) == FINITE else LIKELY
        return Verdict("data", confidence, f"The {bad} came in with the batch{_in_samples(facts)}.")
    if given.is_raw and not _diverged(facts, None):
        summary = f"The {bad} was written by code that whynan cannot see into, such as Triton's or NumPy's."
        return Verdict("unknown", POSSIBLE, summary)
    if given.role is Role.UNTRACED:
        if _diverged(facts, None):
            return _divergence(facts, LIKELY, f"an input computed earlier held {bad}")
        summary = f"An input already held {bad}. It was computed earlier, by work that the replay could not repeat."
        return Verdict(
            "unknown", POSSIBLE, summary + f" It came by way of {given.computed_at}." * bool(given.computed_at)
        )
    if given.role is Role.CONSTANT and origin.value.size == 1:
        summary = f"The {bad} is a single constant of the step, written in its code or computed before it."
        return Verdict("unknown", POSSIBLE, summary)
    if given.role is Role.CONSTANT:
        summary = (
            f"A tensor that is neither a weight nor an argument of the model held {bad} when the step was replayed. "
            "If it is data that the model reads by itself, the data is at fault. "
            "If the model writes it, this very step may have spoiled it."
        )
        return Verdict("state", POSSIBLE, summary)
    if given.is_garbage:
        summary = (
            f"The weight {given.name} held values as large as {origin.value.magnitude:.3g}, and such values were there "
            "before training began. Memory that was never initialised looks like that."
        )
        return Verdict("state", LIKELY if facts.outcome(RESET_STATE) == FINITE else POSSIBLE, summary)
    held = f"{given.role.value} {given.name} held {bad}"
    if not given.bad_from_start and _diverged(facts, None):
        return _divergence(facts, LIKELY, f"the {held}")
    if facts.outcome(RESET_STATE) == NONFINITE and not given.written_by and facts.symptom.phase != "update":
        summary = f"The {held} when the step was replayed. But the step fails from finite values too"
        return Verdict("state", POSSIBLE, f"{summary}, so it has another fault, which may be what spoiled that.")
    if given.bad_from_start and facts.symptom.updates and origin.value.nan:  # an update turns -inf into NaN
        held = f"{given.role.value} {given.name} holds NaN, and was not finite"
    when = "before training began" if given.bad_from_start else "before this step began"
    cured = facts.outcome(RESET_STATE) == FINITE and given.bad_from_start
    writer = f"; it was last written by {given.written_by}" if given.written_by else ""
    return Verdict("state", PROVEN if cured else LIKELY, f"The {held} {when}{writer}.")


def _of_computed_value(facts: Facts, origin: Origin, failure: Failure) -> Verdict:
    assert origin.op is not None
    in_derivative = origin.op.forward is not None and failure.kind is not Kind.SINGULAR
    event = f"{'the derivative of ' if in_derivative else ''}{origin.op.subject.name} {failure.phrase}"
    if failure.kind is Kind.UNINITIALISED:
        return Verdict("state", PROVEN if facts.outcome(RESET_STATE) == FINITE else LIKELY, f"{event}.")
    if failure.bad_state is not None:
        held = f"{failure.bad_state.role.value} {failure.bad_state.name}".strip()
        return Verdict("state", LIKELY, f"The {held} was invalid before this step began: {event}.")
    if failure.uses_weights and _diverged(facts, failure):
        return _divergence(facts, LIKELY, event)
    sound_without = facts.outcome(WITHOUT_SAMPLES) == FINITE
    if sound_without and facts.samples == facts.batch.outliers and failure.kind is not Kind.SINGULAR:
        summary = f"The batch has values far larger than the rest{_in_samples(facts)}, and {event}."
        return Verdict("data", LIKELY, summary)
    if facts.curing_dtype:
        dtype = origin.value.dtype
        # A formula that fails in float32 can as well be called unstable.
        clear = dtype in SIXTEEN_BIT and facts.growth.is_flat and not facts.is_cured_in_part
        what = "The part of the step that fitted in memory" if facts.is_cured_in_part else "The same step"
        summary = f"{event}. {what} is finite in {facts.curing_dtype}, so {dtype} is too narrow for it."
        return Verdict("precision", PROVEN if clear else LIKELY, summary)
    if failure.kind is Kind.OVERFLOW and origin.value.dtype in LARGEST_IN_8_BITS:
        return Verdict("precision", POSSIBLE, f"{event}. No wider dtype could be tried in its place.")
    no_dtype_cures = facts.outcome("float64") == NONFINITE
    if facts.draw is not None and facts.draw.is_noise:
        summary = f"{event}. That comes of random numbers drawn at {facts.draw.site}, whatever the samples are."
        return Verdict("math", LIKELY if no_dtype_cures else POSSIBLE, summary)
    if _is_degenerate_data(facts, origin, failure):
        if _looks_like_a_setting(facts, failure):
            summary = (
                f"{event}. That operand is one number for the whole batch, as a temperature or a schedule's entry is. "
                "If it was computed from the data, the data may be at fault."
            )
            return Verdict("math", POSSIBLE, summary)
        if facts.is_spread_of_a_lone_sample:
            return Verdict("data", LIKELY, f"The batch has only one sample, and {event}.")
        summary = f"The batch is degenerate{_in_samples(facts)}, whatever the weights are: {event}."
        if facts.draw is not None:
            source = f"That comes of random numbers drawn at {facts.draw.site}."
            return Verdict("data", POSSIBLE, f"{summary} {source} Unless they are your data, the formula is at fault.")
        # With every sample hit and no sound step before, the formula is as much a suspect as the batch.
        is_untested = facts.batch.size > 1 and len(facts.samples or ()) == facts.batch.size and not facts.symptom.step
        is_doubtful = is_untested or facts.outcome(WITHOUT_SAMPLES) == NONFINITE
        return Verdict("data", POSSIBLE if is_doubtful else LIKELY, summary)
    if failure.kind in (Kind.SINGULAR, Kind.MASKED, Kind.WRITTEN):
        if not no_dtype_cures:
            return Verdict("math", POSSIBLE, f"{event}. Whether a wider dtype cures it was not checked.")
        if origin.op.prepares_batch and rests_on_earlier_work(origin):
            summary = f"{event}. Its operand comes of earlier work, which could not be tried in a wider dtype."
            return Verdict("math", POSSIBLE, summary)
        if failure.kind is Kind.SINGULAR and origin.op.kind == "div" and not failure.operands:
            summary = (
                f"{event}. The divisor is a Python number. If it counts something in the batch, this batch has none."
            )
            return Verdict("math", POSSIBLE, summary)
        clear = failure.kind is Kind.SINGULAR and failure.uses_weights and facts.growth.is_flat
        return Verdict("math", PROVEN if clear else LIKELY, f"{event}. A wider dtype does not help.")
    if no_dtype_cures:
        return Verdict("math", POSSIBLE, f"{event}. float64 fails too, and the history shows no clear blow-up.")
    return Verdict("unknown", POSSIBLE, f"{event}, and the experiments that would say why could not be run.")


def _is_degenerate_data(facts: Facts, origin: Origin, failure: Failure) -> bool:
    assert origin.op is not None
    if failure.kind is Kind.WRITTEN:
        return origin.op.prepares_batch and not turns_infinity_into_nan(origin.op, origin.value)
    if failure.uses_weights or not failure.uses_batch or origin.op.phase != "forward":
        return False
    if corrupted_a_kept_result(origin, facts.batch.size):
        return False
    if facts.outcome(WITHOUT_SAMPLES) == FINITE:
        return len(facts.samples or ()) <= max(1, facts.batch.size // 2)
    # No test could single out samples. Ordinary inputs would break most rows; a count that is 0 has just one.
    rows = origin.value.shape[0] if origin.value.shape else 1
    is_rare = len(origin.op.broken_rows) <= max(1, rows // 2) or all(value.size == 1 for value in failure.operands)
    corrupted = origin.op.prepares_batch and not facts.is_in_loss and any(facts.batch.nonfinite.values())
    return is_rare or corrupted


def _looks_like_a_setting(facts: Facts, failure: Failure) -> bool:
    may_be_a_samples = facts.batch.size == 1 or facts.is_in_loop or facts.outcome(WITHOUT_SAMPLES) == FINITE
    return failure.kind is Kind.SINGULAR and not may_be_a_samples and is_a_lone_number(failure.operands)


def _diverged(facts: Facts, failure: Failure | None) -> bool:
    growth = facts.growth
    if facts.wide_loss is not None and growth.weights.factor >= 3:
        growth = replace(growth, loss=Change(growth.loss.before, max(growth.loss.now, facts.wide_loss, key=abs)))
    return growth.is_divergence(at_singularity=failure is not None and failure.kind is Kind.SINGULAR)


def _divergence(facts: Facts, confidence: str, event: str) -> Verdict:
    if facts.unexplained_spike:
        summary = f"Training blew up until {event}. But first, {facts.unexplained_spike}: the rate may not be to blame."
        return Verdict("unknown", POSSIBLE, summary)
    return Verdict("divergence", confidence, f"Training blew up ({facts.growth.describe()}) until {event}.")


def _in_samples(facts: Facts) -> str:
    samples = facts.samples or []
    if len(samples) > 8:
        return f" in {len(samples)} of its {facts.batch.size} samples"
    return f" in sample{'s' * (len(samples) > 1)} {', '.join(map(str, samples))}" if samples else ""


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
