"""The experiments, in order."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import replace

from ..base.errors import NotRun
from ..replay.changes import AsItWas, ResetState, Standardised, Upcast, WithoutSamples
from ..replay.protocols import Reruns
from ..replay.results import Batch
from ..trace.failure_kinds import Kind
from ..trace.graph import LARGEST_IN_8_BITS, SIXTEEN_BIT, Op, Role
from ..trace.origin import Origin, corrupted_a_kept_result, garbage_behind
from . import device_plan, first_updates, onset, records, replica_plan, scan, swallowed_input, triggers
from .facts import (
    FINITE,
    MACHINE_CAUSES,
    NONFINITE,
    NOT_RUN,
    OLD_WEIGHTS,
    REPLAY,
    RESET_STATE,
    STANDARDISED,
    WITHOUT_SAMPLES,
)
from .rules.table import decide
from .runner import ExperimentRunner

_MOST_SAMPLES_TESTED_ALONE = 64
# A step that a wider dtype saves may be a hard one, so it gets more room than a fix does.
_SLACK_OF_A_VERDICT = 1e6


def investigate(runner: ExperimentRunner) -> None:
    examine_device(runner)
    origin = runner.facts.origin
    if isinstance(runner.recorded, Reruns):
        with contextlib.suppress(NotRun):
            runner.facts.set_up = runner.recorded.set_up()
    if origin is not None and decide(runner.facts).cause not in MACHINE_CAUSES:
        if _blames_garbage(runner, origin):
            return
        origin = swallowed_input.blame(runner, origin)
        _test_state(runner, origin)
        _upcast(runner, origin)
        find_samples(runner, origin)
        _test_scale(runner)
        first_updates.try_lower_rates(runner)
    if runner.may_scan and triggers.is_worth_it(runner.facts, decide(runner.facts).cause):
        triggers.find_onset(runner)


def examine_rise(runner: ExperimentRunner) -> None:
    """For a loss that is finite. If the weights from before do no better on this batch, the task has changed."""
    facts, recorded = runner.facts, runner.recorded
    found = onset.find(runner.timeline)
    snapshot = runner.snapshots.before(found.step) if found else None
    if snapshot is None or not isinstance(recorded, Reruns):
        runner.record(OLD_WEIGHTS, NOT_RUN, "no snapshot from before the rise can be run")
        return
    try:
        facts.set_up, facts.device = recorded.set_up(), recorded.accelerator()
        loss, now = recorded.loss_with(snapshot), facts.symptom.loss
    except NotRun as reason:
        runner.record(OLD_WEIGHTS, NOT_RUN, str(reason))
        return
    is_better = loss is not None and now is not None and loss < now - facts.rise / 2
    detail = f"loss {loss or 0:.4g} with the weights of update {snapshot.updates}, against {now or 0:.4g} now"
    runner.record(OLD_WEIGHTS, FINITE if is_better else NONFINITE, detail)


def examine_device(runner: ExperimentRunner) -> None:
    """All that a finite but absurd gradient gets, since that is a finding only if the device is at fault."""
    runner.trace()
    _replay(runner)
    device_plan.examine_device(runner)
    replica_plan.examine_replicas(runner)


def audit(runner: ExperimentRunner) -> None:
    """For a step in which nothing has gone visibly wrong."""
    runner.facts.device = runner.recorded.accelerator()
    if runner.facts.device:
        device_plan.audit(runner)
        device_plan.try_other_kernels(runner)


def _replay(runner: ExperimentRunner) -> None:
    outcome = runner.experiment(REPLAY, "replaying the step", AsItWas())
    seen = runner.facts.symptom.loss
    if outcome is None or outcome.loss is None or seen is None:
        return
    runner.facts.same_loss = math.isclose(seen, outcome.loss, rel_tol=1e-5)
    runner.facts.replay_fails_sooner = math.isfinite(seen) and not math.isfinite(outcome.loss)
    if math.isfinite(seen) and not outcome.finite and not math.isclose(seen, outcome.loss, rel_tol=0.02, abs_tol=1e-6):
        runner.facts.symptom = replace(runner.facts.symptom, approximate=True)


def _test_scale(runner: ExperimentRunner) -> None:
    facts, failure = runner.facts, runner.facts.failure
    if failure is None or failure.kind is not Kind.OVERFLOW or decide(facts).cause not in ("math", "unknown"):
        return
    with contextlib.suppress(NotRun):
        outcome = runner.attempt("replaying with standardised inputs", Standardised())
        is_cured = outcome.finite and not facts.growth.usual.objection(outcome.loss)
        runner.record(STANDARDISED, FINITE if is_cured else NONFINITE, outcome.detail)


def _blames_garbage(runner: ExperimentRunner, origin: Origin) -> bool:
    """A wider dtype survives an uninitialised weight too, and an update spreads it like a divergence."""
    garbage, facts = garbage_behind(origin), runner.facts
    if garbage is None:
        return False
    outcome = runner.experiment(RESET_STATE, "replaying with ordinary weights", ResetState())
    if not (outcome and outcome.finite) and decide(facts).cause != "divergence":
        return False
    facts.origin, facts.failure = garbage, None
    return True


def _test_state(runner: ExperimentRunner, origin: Origin) -> None:
    bad_state = origin.given is not None and origin.given.role in (Role.WEIGHT, Role.BUFFER, Role.SLOT)
    failure = runner.facts.failure
    if bad_state or (failure and (failure.kind is Kind.UNINITIALISED or failure.bad_state)):
        runner.experiment(RESET_STATE, "replaying with finite state", ResetState())


def _upcast(runner: ExperimentRunner, origin: Origin) -> None:
    if runner.facts.failure is None or runner.facts.failure.kind is Kind.UNINITIALISED:
        return
    for dtype in ("float32", "float64") if origin.value.dtype in SIXTEEN_BIT else ("float64",):
        outcome = runner.experiment(dtype, f"replaying in {dtype}", Upcast(dtype))
        if outcome and outcome.finite:
            runner.facts.wide_loss = outcome.loss
            if absurd := runner.facts.growth.usual.objection(outcome.loss, slack=_SLACK_OF_A_VERDICT):
                runner.forget(dtype)
                runner.record(dtype, NONFINITE, f"finite, but with {absurd}")
            return
        if outcome and any(value.dtype in LARGEST_IN_8_BITS for op in runner.ops for value in op.outputs):
            runner.forget(dtype)
            runner.record(dtype, NOT_RUN, "the step's float8 values cannot be upcast, and with them it stays broken")


def find_samples(runner: ExperimentRunner, origin: Origin) -> None:
    if origin.given is not None and origin.given.role is not Role.BATCH:
        return
    try:
        runner.facts.batch = batch = runner.do("looking at the batch", runner.recorded.batch)
        is_of_samples = batch.size and not corrupted_a_kept_result(origin, batch.size)
        if is_of_samples and decide(runner.facts).cause not in ("divergence", "state"):
            _test_samples(runner, origin, batch)
    except NotRun as reason:
        runner.record(WITHOUT_SAMPLES, NOT_RUN, str(reason))
    if records.may_be_to_blame(runner.facts) and decide(runner.facts).cause not in ("divergence", "state"):
        _find_records(runner)


def _find_records(runner: ExperimentRunner) -> None:
    with contextlib.suppress(NotRun), records.searched(runner) as search:
        if search is None or decide(runner.facts).cause != "data":
            return
        if not runner.may_scan:
            scan.note_known(search)
            return
        left, extra = runner.seconds_left, runner.scan_seconds
        with runner.until(time.monotonic() + max(left / 2, extra)):
            scan.Scanner(search, is_whole=extra > 0).run()
        if extra:
            runner.recorded.deadline = time.monotonic() + left


def _test_samples(runner: ExperimentRunner, origin: Origin, batch: Batch) -> None:
    def is_sound_without(samples: list[int]) -> bool:
        return runner.attempt("replaying without suspect samples", WithoutSamples(tuple(samples))).finite

    facts, failure = runner.facts, runner.facts.failure
    from_data = failure is None or (failure.uses_batch and not failure.uses_weights)
    guesses = [guess for guess in _sample_guesses(origin, batch) if guess]
    if from_data and (batch.size == 1 or (guesses and len(guesses[0]) == batch.size)):
        facts.samples = list(range(batch.size))
        raise NotRun("the batch has no other sample")
    if failure is None and guesses:
        facts.samples = guesses[0]
    guesses = [guess for guess in guesses if len(guess) < batch.size]
    faulty = next(filter(is_sound_without, guesses), None)
    if faulty is None and from_data and 1 < batch.size <= _MOST_SAMPLES_TESTED_ALONE:
        everyone = range(batch.size)
        failing = [i for i in everyone if not is_sound_without([j for j in everyone if j != i])]
        if 0 < len(failing) < batch.size and is_sound_without(failing):
            faulty = failing
    tested = faulty or next(iter(guesses), None)
    if tested:
        facts.samples = faulty or facts.samples
        facts.sound_batch = WithoutSamples(tuple(faulty)) if faulty else None
        runner.experiment(WITHOUT_SAMPLES, "", WithoutSamples(tuple(tested)), f"{len(tested)} of {batch.size} replaced")


def _sample_guesses(origin: Origin, batch: Batch) -> list[list[int]]:
    """Sets of samples that may be to blame, likeliest first."""
    holding_bad = sorted({sample for samples in batch.nonfinite.values() for sample in samples})
    op = origin.value.producer
    if op is None:
        return [batch.nonfinite.get(origin.given.name, []) if origin.given else [], holding_bad]
    by_position = samples_where_it_broke(op, batch.size)
    if op.prepares_batch:
        return [holding_bad, by_position]
    # Under tensor parallelism, other ranks' bad samples show once their results have joined this one's.
    on_any_rank = {sample for later in origin.path for sample in samples_where_it_broke(later, batch.size)}
    return [batch.outliers, by_position, sorted(on_any_rank.union(by_position))]


def samples_where_it_broke(op: Op, batch_size: int) -> list[int]:
    rows = next((output.shape[0] for output in op.outputs if output.bad and output.shape), 0)
    return sorted({row * batch_size // rows for row in op.broken_rows}) if rows and rows % batch_size == 0 else []
