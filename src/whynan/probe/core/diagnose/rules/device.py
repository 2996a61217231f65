"""The rules for `backend` and `hardware`. Each needs an op, or a kernel, that an experiment showed to be at fault."""

from __future__ import annotations

from ...replay.results import OpCheck
from ...trace.failure_kinds import Kind
from ..facts import CPU, FINITE, LIKELY, NONFINITE, POSSIBLE, PROVEN, REPLAY, Facts, Verdict


def blame_device(facts: Facts, diverged: bool) -> Verdict | None:
    op_check = facts.op_check
    if op_check is not None and op_check.is_faulty and bears_on_symptom(facts, op_check, diverged):
        return _of_flaky_op(facts, op_check) if op_check.comes_and_goes else _of_wrong_op(facts, op_check)
    if facts.lone_gradient is not None:
        summary = (
            f"{facts.lone_gradient.name} gave a broken gradient once on {facts.device}. Replays repeat the loss and "
            "every other gradient, so its inputs were the same, and in them it is sound. It did not happen again."
        )
        return Verdict("hardware", POSSIBLE, summary)
    has_ordinary_loss = facts.cured_loss is not None and abs(facts.cured_loss) <= 10 * abs(facts.growth.loss.before)
    if diverged and not has_ordinary_loss:  # at such magnitudes, any change of kernel can help by luck
        return None
    if facts.miscompiled:
        culprit = f"compiled {facts.miscompiled_op.name}" if facts.miscompiled_op else "compiled code"
        summary = f"The {culprit} gives a result that is not finite. Uncompiled, the same step and inputs are sound."
        if facts.faulty_optimisation:
            summary += f" So they are with {facts.faulty_optimisation} off."
        return Verdict("backend", PROVEN if facts.miscompiled_op or facts.faulty_optimisation else LIKELY, summary)
    if facts.curing_kernel is not None and facts.origin and facts.origin.op:
        summary = (
            f"The kernel {facts.origin.op.kernel} gives a result that is not finite. "
            f"With {facts.curing_kernel.name}, the same step and inputs are sound."
        )
        return Verdict("backend", PROVEN if facts.outcome(REPLAY) == NONFINITE else LIKELY, summary)
    return None


def bears_on_symptom(facts: Facts, op_check: OpCheck, diverged: bool) -> bool:
    """A wrong kernel explains a step that fails on the CPU too only by having ruined the weights earlier."""
    origin, failure = facts.origin, facts.failure
    if facts.outcome(CPU) != NONFINITE or origin is None or origin.op is op_check.op:
        return True
    if op_check.op.is_transfer and origin.given is not None:
        return True
    return diverged or (failure is not None and failure.uses_weights and failure.kind is Kind.OVERFLOW)


def _of_wrong_op(facts: Facts, op_check: OpCheck) -> Verdict:
    if op_check.op.is_transfer:
        return Verdict(
            "backend", LIKELY, f"A copy to {op_check.op.device} arrives damaged every time ({op_check.detail})."
        )
    summary = f"{op_check.op.name} is wrong on {facts.device} every time ({op_check.detail}), and right on the CPU."
    if facts.outcome(CPU) == NONFINITE:
        return Verdict("backend", LIKELY, f"{summary} The step fails on the CPU too: its weights may be ruined by now.")
    return Verdict("backend", PROVEN if facts.outcome(CPU) == FINITE else LIKELY, summary)


def _of_flaky_op(facts: Facts, op_check: OpCheck) -> Verdict:
    seen = (
        f"{op_check.op.name} gave both sound and broken results on identical inputs on {facts.device or 'the CPU'} "
        f"({op_check.broken} of {op_check.runs} runs broken)"
    )
    if op_check.reads_stale_memory:
        return Verdict(
            "backend", LIKELY, f"{seen}. It follows what freed memory held, so the kernel reads such memory."
        )
    if not op_check.op.is_builtin:
        return Verdict(
            "unknown", POSSIBLE, f"{seen}. It is a custom op, which may keep state or have a race of its own."
        )
    summary = f"{seen}, with the device synchronised around it. A race inside the kernel would look the same."
    return Verdict("hardware", LIKELY if facts.device else POSSIBLE, summary)
