"""Rules for `backend` and `hardware`. Each needs an experiment that the device, a kernel or the compiler failed."""

from __future__ import annotations

from ...replay.results import OpCheck
from ...trace.failure_kinds import Kind
from ..facts import CPU, FINITE, LIKELY, NONFINITE, POSSIBLE, PROVEN, REPLAY, Facts, Verdict
from .common import has_diverged, unknown


def _failed_check(facts: Facts) -> OpCheck | None:
    """A wrong kernel explains a step that fails on the CPU too only by having ruined the weights earlier."""
    check, origin, failure = facts.op_check, facts.origin, facts.failure
    if check is None or not check.is_faulty:
        return None
    if facts.outcome(CPU) != NONFINITE or origin is None or origin.op is check.op:
        return check
    is_bad_upload = check.op.is_transfer and origin.given is not None
    weights_overflowed = failure is not None and failure.uses_weights and failure.kind is Kind.OVERFLOW
    return check if is_bad_upload or weights_overflowed or has_diverged(facts, failure) else None


def _flaky(facts: Facts, check: OpCheck) -> str:
    return (
        f"{check.op.name} gave both right and wrong results on identical inputs on {facts.device or 'the CPU'} "
        f"({check.broken} of {check.runs} runs broken)"
    )


def reads_freed_memory(facts: Facts) -> Verdict | None:
    if (check := _failed_check(facts)) and check.comes_and_goes and check.reads_stale_memory:
        why = "The result depends on what freed memory held, so the kernel reads uninitialised memory."
        return Verdict("backend", LIKELY, f"{_flaky(facts, check)}. {why}")
    return None


def flaky_custom_op(facts: Facts) -> Verdict | None:
    if (check := _failed_check(facts)) and check.comes_and_goes and not check.op.is_builtin:
        return unknown(f"{_flaky(facts, check)}. It is a custom op, which may keep state or have a race of its own.")
    return None


def flaky_op(facts: Facts) -> Verdict | None:
    if (check := _failed_check(facts)) and check.comes_and_goes:
        caveat = "with the device synchronised around it. A race inside the kernel would look the same."
        return Verdict("hardware", LIKELY if facts.device else POSSIBLE, f"{_flaky(facts, check)}, {caveat}")
    return None


def wrong_op(facts: Facts) -> Verdict | None:
    check = _failed_check(facts)
    if check is None:
        return None
    if check.op.is_transfer:
        return Verdict("backend", LIKELY, f"A copy to {check.op.device} arrives damaged every time ({check.detail}).")
    summary = f"{check.op.name} is wrong on {facts.device} every time ({check.detail}), and right on the CPU."
    if facts.outcome(CPU) == NONFINITE:
        return Verdict("backend", LIKELY, f"{summary} The step fails on the CPU too: its weights may be ruined by now.")
    return Verdict("backend", PROVEN if facts.outcome(CPU) == FINITE else LIKELY, summary)


def lone_gradient(facts: Facts) -> Verdict | None:
    if facts.lone_gradient is None:
        return None
    summary = (
        f"{facts.lone_gradient.name} gave a broken gradient once on {facts.device}. Replays repeat the loss and "
        "every other gradient, so its inputs were the same, and in them it is fine. It did not happen again."
    )
    return Verdict("hardware", POSSIBLE, summary)


def _cure_may_be_luck(facts: Facts) -> bool:
    """At the magnitudes of a divergence, any change of kernel can help."""
    has_ordinary_loss = facts.cured_loss is not None and abs(facts.cured_loss) <= 10 * abs(facts.growth.loss.before)
    return has_diverged(facts, facts.failure) and not has_ordinary_loss


def miscompiled(facts: Facts) -> Verdict | None:
    if not facts.miscompiled or _cure_may_be_luck(facts):
        return None
    culprit = f"compiled {facts.miscompiled_op.name}" if facts.miscompiled_op else "compiled code"
    summary = f"The {culprit} gives a result that is not finite. Uncompiled, the same step and inputs are fine."
    summary += f" They are also fine with {facts.faulty_optimisation} off." * bool(facts.faulty_optimisation)
    return Verdict("backend", PROVEN if facts.miscompiled_op or facts.faulty_optimisation else LIKELY, summary)


def wrong_kernel(facts: Facts) -> Verdict | None:
    if facts.curing_kernel is None or not (facts.origin and facts.origin.op) or _cure_may_be_luck(facts):
        return None
    summary = (
        f"The kernel {facts.origin.op.kernel} gives a result that is not finite. "
        f"With {facts.curing_kernel.name}, the same step and inputs are fine."
    )
    return Verdict("backend", PROVEN if facts.outcome(REPLAY) == NONFINITE else LIKELY, summary)


def rounding_at_singularity(facts: Facts) -> Verdict | None:
    is_singular = facts.failure is not None and facts.failure.kind is Kind.SINGULAR
    if is_singular and not facts.can_check_ops and (seen := finite_on_cpu(facts)):
        return unknown(f"{seen.summary} It is near a singularity, where ordinary rounding can make that difference.")
    return None


def finite_on_cpu(facts: Facts) -> Verdict | None:
    # If the op fails on the CPU too, given the same inputs, rounding before it decides, and not a wrong kernel.
    is_marginal = not (facts.origin and facts.failure) or (facts.op_check and facts.op_check.cpu_sound is False)
    if is_marginal or (facts.outcome(CPU), facts.outcome(REPLAY)) != (FINITE, NONFINITE):
        return None
    summary = f"The step fails on {facts.device} and is fine on the CPU, but no single op was found to be wrong."
    return Verdict("backend", POSSIBLE, summary)
