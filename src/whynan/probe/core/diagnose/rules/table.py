"""The verdict: the first rule that applies decides. A rule may take for granted that those above it did not."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, NamedTuple

from ..facts import LIKELY, NONFINITE, PROVEN, REPLAY, Facts, Verdict
from . import device, distributed, first_updates, inputs, onset, ops, replay, set_up


class Rule(NamedTuple):
    # It stands in report.json, and begins with the cause.
    id: str
    test: Callable[[Facts], Verdict | None]


# These rest on an experiment on the machine, or claim nothing that an inexact replay could undermine.
_ON_THE_MACHINE = (
    Rule("state.saved-copy", set_up.saved_copy),
    Rule("math.domain-error", set_up.domain_error),
    Rule("hardware.silent-fault", set_up.silent_fault),
    Rule("distributed.damaged-collective", distributed.damaged_collective),
    Rule("distributed.damaged-in-comm-hook", distributed.damaged_in_comm_hook),
    Rule("distributed.overflow-in-reduction", distributed.overflow_in_reduction),
    Rule("distributed.bad-reduction", distributed.bad_reduction),
    Rule("unknown.unmeasured-reduction", distributed.unmeasured_reduction),
    Rule("unknown.no-rank-to-blame", distributed.no_rank_to_blame),
    Rule("distributed.bad-link", distributed.bad_link),
    Rule("backend.reads-freed-memory", device.reads_freed_memory),
    Rule("unknown.flaky-custom-op", device.flaky_custom_op),
    Rule("hardware.flaky-op", device.flaky_op),
    Rule("backend.wrong-op", device.wrong_op),
    Rule("hardware.lone-gradient", device.lone_gradient),
    Rule("backend.miscompiled", device.miscompiled),
    Rule("backend.wrong-kernel", device.wrong_kernel),
    Rule("unknown.rounding-at-singularity", device.rounding_at_singularity),
    Rule("backend.finite-on-cpu", device.finite_on_cpu),
)
_ON_THE_ONSET = (
    Rule("hardware.unrepeated-kick", onset.unrepeated_on_device),
    Rule("unknown.unrepeated-kick", onset.unrepeated),
    Rule("data.kick", onset.kick),
    Rule("state.poisoned-buffer", onset.poisoned_buffer),
    Rule("state.eval-mode", onset.eval_mode),
    Rule("precision.half-moments", onset.half_moments),
    Rule("divergence.triggered", onset.triggered),
)
_ON_THE_REPLAY = (
    Rule("divergence.untraced", replay.untraced_divergence),
    Rule("unknown.not-replayed", replay.not_replayed),
    Rule("precision.accumulated-gradients", replay.accumulated_gradients),
    Rule("unknown.finite-replay", replay.finite_replay),
    Rule("unknown.not-traced", replay.not_traced),
    Rule("unknown.another-fault", replay.another_fault),
    Rule("unknown.outside-the-framework", replay.outside_the_framework),
)
# These read the trace, so they prove nothing unless the replay was exact and failed as the step did.
_ON_THE_TRACE = (
    Rule("divergence.bad-input", inputs.diverged),
    Rule("data.computed-batch", inputs.computed_batch),
    Rule("data.bad-batch", inputs.bad_batch),
    Rule("unknown.hidden-writer", inputs.hidden_writer),
    Rule("unknown.earlier-work", inputs.earlier_work),
    Rule("unknown.bad-constant", inputs.bad_constant),
    Rule("state.bad-attribute", inputs.bad_attribute),
    Rule("state.uninitialised-weight", inputs.uninitialised_weight),
    Rule("state.fails-when-reset", inputs.fails_when_reset),
    Rule("state.bad-value", inputs.bad_state),
    Rule("state.uninitialised-memory", ops.uninitialised_memory),
    Rule("state.invalid-value", ops.invalid_state),
    Rule("divergence.blow-up", ops.blow_up),
    Rule("data.outliers", ops.outliers),
    Rule("data.unscaled-inputs", set_up.unscaled_inputs),
    Rule("divergence.first-updates", first_updates.blown_up_at_once),
    Rule("precision.narrow-dtype", ops.narrow_dtype),
    Rule("precision.float8", ops.float8),
    Rule("math.padding", ops.padding),
    Rule("math.random-operand", ops.random_operand),
    Rule("math.singular-setting", ops.singular_setting),
    Rule("data.lone-sample", ops.lone_sample),
    Rule("data.degenerate-batch", ops.degenerate_batch),
    Rule("math.unconfirmed-singularity", ops.unconfirmed_singularity),
    Rule("math.singularity", ops.singularity),
    Rule("math.no-dtype-cures", ops.no_dtype_cures),
    Rule("unknown.no-evidence", ops.no_evidence),
)
RULES = (*_ON_THE_MACHINE, *_ON_THE_ONSET, *_ON_THE_REPLAY, *_ON_THE_TRACE)


def is_of_onset(verdict: Verdict) -> bool:
    return any(verdict.rule == rule.id for rule in _ON_THE_ONSET)


def decide(facts: Facts) -> Verdict:
    rule, verdict = next((rule, verdict) for rule in RULES if (verdict := rule.test(facts)))
    is_exact = facts.outcome(REPLAY) == NONFINITE and not facts.symptom.approximate
    if verdict.confidence == PROVEN and rule in _ON_THE_TRACE and not is_exact:
        verdict = replace(verdict, confidence=LIKELY)
    return replace(verdict, rule=verdict.rule or rule.id)
