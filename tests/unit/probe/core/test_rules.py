"""Each rule of the verdict, with facts that fire it and facts that just miss it."""

from dataclasses import replace

import pytest
from facts import BLOWN_UP, SITE, bad_input, facts, failed_op, negative_buffer, of_batch, op

from whynan.probe.core.diagnose.faulty_rank import OWN, REDUCTION, UNPLACED, FaultyRank
from whynan.probe.core.diagnose.onset import Onset
from whynan.probe.core.diagnose.rules.table import RULES, decide
from whynan.probe.core.record.history import Change, Growth
from whynan.probe.core.replay.changes import OtherKernel
from whynan.probe.core.replay.results import Batch, OpCheck
from whynan.probe.core.trace.failure_kinds import Kind
from whynan.probe.core.trace.graph import Role
from whynan.probe.core.trace.random_draws import Draw

MERGED = {"faulty_rank": FaultyRank(REDUCTION, 0, 2, True, measured=True), "reduction": "all_reduce"}
UNMEASURED = {"faulty_rank": FaultyRank(REDUCTION, 0, 2), "reduction": "all_reduce"}
ON_GPU = {"device": "cuda:0", **failed_op()}
FLAKY, WRONG = OpCheck(op(), 10, 3, True), OpCheck(op(), 10, 10, True)
OVERFLOW = failed_op(Kind.OVERFLOW, "exp")
DEGENERATE = {**failed_op(operand=of_batch()), "batch": Batch(8), "samples": [3]}
OUTLIER = {**OVERFLOW, "batch": Batch(8, outliers=[3]), "samples": [3]}
HALF_SUM = {"symptom": {"is_half_sum": True}, "ran": {"replay": True}}
LONE = {**failed_op(name="std", operand=of_batch((1,))), "batch": Batch(1)}
NO_CURE = {"ran": {"float64": False}}


def began(trigger, proof=None):
    return {"onset": Onset(40, 40, trigger, 1.0, 0.1, proof=proof)}


# By id: the confidence, the facts that fire it, and one change that makes it miss.
CASES = {
    "state.saved-copy": ("likely", {"symptom": {"kind": "saved copy"}}, {"symptom": {}}),
    "math.domain-error": ("likely", {"symptom": {"kind": "domain error"}}, {"symptom": {}}),
    "hardware.silent-fault": ("possible", {"symptom": {"kind": "mismatch"}}, {"symptom": {}}),
    "hardware.unrepeated-kick": ("possible", {**began("unrepeated"), "device": "cuda:0"}, {"device": None}),
    "unknown.unrepeated-kick": ("possible", began("unrepeated"), began("rate")),
    "data.kick": ("proven", {**began("batch", "Sound."), "extreme_samples": [3]}, began("batch")),
    "state.poisoned-buffer": ("possible", began("buffer"), began("rate")),
    "state.eval-mode": ("proven", began("eval mode", "Sound."), began("rate", "Sound.")),
    "precision.half-moments": ("likely", began("half moments", "Sound."), began("rate", "Sound.")),
    "divergence.triggered": ("proven", began("rate", "Sound."), began("rate")),
    "data.unscaled-inputs": ("proven", {**OVERFLOW, "ran": {"standardised": True}}, {"ran": {"standardised": False}}),
    "math.padding": ("likely", {**failed_op(), "fails_only_together": True}, {"fails_only_together": False}),
    "distributed.damaged-collective": (
        "proven",
        {**MERGED, "ran": {"collective": False}},
        {"ran": {"collective": True}},
    ),
    "distributed.damaged-in-comm-hook": (
        "proven",
        {**MERGED, "ran": {"comm_hook": False}},
        {"ran": {"comm_hook": True}},
    ),
    "distributed.overflow-in-reduction": (
        "proven",
        {**MERGED, "ran": {"own_gradients": False, "collective": True}},
        {"ran": {"own_gradients": False}},
    ),
    "distributed.bad-reduction": ("likely", MERGED, UNMEASURED),
    "unknown.unmeasured-reduction": ("possible", UNMEASURED, MERGED),
    "unknown.no-rank-to-blame": (
        "possible",
        {"faulty_rank": FaultyRank(UNPLACED, 0, 2)},
        {"faulty_rank": FaultyRank(OWN, 0, 2)},
    ),
    "distributed.bad-link": (
        "proven",
        {"bad_link": WRONG, "ran": {"one_device": True}},
        {"ran": {"one_device": False}},
    ),
    "backend.reads-freed-memory": (
        "likely",
        {**ON_GPU, "op_check": replace(FLAKY, reads_stale_memory=True)},
        {"op_check": FLAKY},
    ),
    "unknown.flaky-custom-op": (
        "possible",
        {**ON_GPU, "op_check": replace(FLAKY, op=op(is_builtin=False))},
        {"op_check": FLAKY},
    ),
    "hardware.flaky-op": ("likely", {**ON_GPU, "op_check": FLAKY}, {"ran": {"cpu": False}}),
    "backend.wrong-op": (
        "proven",
        {**ON_GPU, "op_check": WRONG, "ran": {"cpu": True}},
        {"op_check": replace(WRONG, cpu_sound=False)},
    ),
    "hardware.lone-gradient": ("possible", {"lone_gradient": op(), "ran": {"replay": True}}, {"lone_gradient": None}),
    "backend.miscompiled": ("proven", {"miscompiled": True, "miscompiled_op": op()}, {"growth": BLOWN_UP}),
    "backend.wrong-kernel": ("proven", {**ON_GPU, "curing_kernel": OtherKernel("math", op())}, {"growth": BLOWN_UP}),
    "unknown.rounding-at-singularity": ("possible", {**ON_GPU, "ran": {"cpu": True}, "can_check_ops": False}, OVERFLOW),
    "backend.finite-on-cpu": (
        "possible",
        {**ON_GPU, "ran": {"cpu": True}},
        {"op_check": replace(WRONG, cpu_sound=False)},
    ),
    "divergence.untraced": ("possible", {"growth": BLOWN_UP}, {"ran": {"replay": True}}),
    "unknown.not-replayed": ("possible", {"ran": {"replay": None}}, {"ran": {"replay": False}}),
    "precision.accumulated-gradients": (
        "possible",
        {**HALF_SUM, "growth": Growth(gradients=Change(3e4, 4e4))},
        {"growth": Growth()},
    ),
    "unknown.finite-replay": ("possible", {"ran": {"replay": True}}, {"symptom": {"approximate": True}}),
    "unknown.not-traced": ("possible", {"ran": {"trace": None}}, OVERFLOW),
    "unknown.another-fault": ("possible", {**OVERFLOW, "replay_fails_sooner": True}, {"growth": BLOWN_UP}),
    "unknown.outside-the-framework": ("possible", bad_input(Role.BATCH, may_come_from=SITE), {"growth": BLOWN_UP}),
    "divergence.bad-input": (
        "likely",
        {**bad_input(Role.WEIGHT), "growth": BLOWN_UP},
        bad_input(Role.WEIGHT, bad_from_start=True),
    ),
    "data.computed-batch": ("possible", bad_input(Role.BATCH, computed_at=SITE), bad_input(Role.BATCH)),
    "data.bad-batch": ("proven", {**bad_input(Role.BATCH), "ran": {"without_samples": True}}, bad_input(Role.UNTRACED)),
    "unknown.hidden-writer": ("possible", bad_input(Role.CONSTANT, is_raw=True), {"growth": BLOWN_UP}),
    "unknown.earlier-work": ("possible", bad_input(Role.UNTRACED), {"growth": BLOWN_UP}),
    "unknown.bad-constant": ("possible", bad_input(Role.CONSTANT, ()), bad_input(Role.CONSTANT)),
    "state.bad-attribute": ("possible", bad_input(Role.CONSTANT), bad_input(Role.BUFFER)),
    "state.uninitialised-weight": ("possible", bad_input(Role.WEIGHT, is_garbage=True), bad_input(Role.WEIGHT)),
    "state.fails-when-reset": (
        "possible",
        {**bad_input(Role.BUFFER), "ran": {"reset_state": False}},
        bad_input(Role.BUFFER, written_by="div_"),
    ),
    "state.bad-value": (
        "proven",
        {**bad_input(Role.WEIGHT, bad_from_start=True), "ran": {"reset_state": True}},
        {"ran": {"reset_state": False}},
    ),
    "state.uninitialised-memory": ("proven", {**failed_op(Kind.UNINITIALISED), "ran": {"reset_state": True}}, OVERFLOW),
    "state.invalid-value": (
        "likely",
        failed_op(operand=negative_buffer()),
        failed_op(operand=replace(negative_buffer(), low=0)),
    ),
    "divergence.blow-up": ("likely", {**OVERFLOW, "growth": BLOWN_UP}, failed_op(operand=of_batch())),
    "data.outliers": ("likely", {**OUTLIER, "ran": {"without_samples": True}}, {"samples": [4]}),
    "divergence.first-updates": (
        "likely",
        {**OVERFLOW, **NO_CURE, "growth": Growth(1, Change(2, 2), is_cured_by_lower_rate=True)},
        {"growth": Growth(1, Change(2, 2))},
    ),
    "precision.narrow-dtype": (
        "proven",
        {**failed_op(Kind.OVERFLOW, dtype="float16"), "ran": {"float32": True}},
        NO_CURE,
    ),
    "precision.float8": ("possible", failed_op(Kind.OVERFLOW, dtype="float8_e4m3fn"), OVERFLOW),
    "math.random-operand": ("likely", {**DEGENERATE, **NO_CURE, "draw": Draw(SITE, True)}, {"draw": Draw(SITE, False)}),
    "math.singular-setting": ("possible", {**DEGENERATE, **failed_op(operand=of_batch(()))}, {"is_in_loop": True}),
    "data.lone-sample": ("likely", LONE, {"symptom": {"step": 0}}),
    "data.degenerate-batch": ("likely", {**DEGENERATE, "ran": {"without_samples": True}}, {"samples": [0, 1, 2, 3, 4]}),
    "math.unconfirmed-singularity": ("possible", failed_op(), NO_CURE),
    "math.singularity": ("proven", {**failed_op(), **NO_CURE}, {"ran": {"float64": True}}),
    "math.no-dtype-cures": ("possible", {**OVERFLOW, **NO_CURE}, {"ran": {"float64": None}}),
    "unknown.no-evidence": ("possible", OVERFLOW, NO_CURE),
}


@pytest.mark.parametrize("rule", [rule.id for rule in RULES])
def test_rule_fires_and_just_misses(rule):
    confidence, fields, change = CASES[rule]
    verdict = decide(facts(**fields))
    assert (verdict.rule, verdict.cause, verdict.confidence) == (rule, rule.partition(".")[0], confidence)
    assert decide(facts(**{**fields, **change})).rule != rule


def test_inexact_replay_proves_nothing_about_the_trace():
    assert decide(facts(**failed_op(), **NO_CURE, symptom={"approximate": True})).confidence == "likely"


def test_unexplained_spike_keeps_the_rate_from_being_blamed():
    verdict = decide(facts(**OVERFLOW, growth=BLOWN_UP, unexplained_spike="at step 3 the gradient norm jumped"))
    assert (verdict.cause, verdict.rule) == ("unknown", "unknown.spike-before-blow-up")
