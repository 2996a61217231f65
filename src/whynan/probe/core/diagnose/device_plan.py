"""The experiments that tell a wrong kernel from a failing device, and both from a fault in the script."""

from __future__ import annotations

from ..base.errors import NotRun
from ..replay.changes import AsItWas, OnCpu, Uncompiled
from ..replay.results import Trial
from ..trace.failure_kinds import Kind
from ..trace.graph import Op, Value
from .facts import AUDIT, CPU, FINITE, NONFINITE, NOT_RUN, OP_ON_CPU, OP_ON_DEVICE, REPEAT, REPLAY, UNCOMPILED
from .runner import Bench

# Shares of the time that is left. A fault that comes and goes is rare on a CPU, so there the search is short.
_CPU_SHARE = 0.25
_AUDIT_SHARE = 0.3
_HUNT_SHARE = 0.5
_MOST_HUNTS = {"cpu": 10, "accelerator": 3000}
_COMPILED_REPEATS = 3


def examine_device(bench: Bench) -> None:
    facts = bench.facts
    try:
        facts.device = bench.lab.accelerator()
    except NotRun:
        return
    _try_origin(bench)
    if facts.device and (facts.origin or facts.outcome(REPLAY) == NONFINITE):
        with bench.within(_CPU_SHARE):  # a step that fills a GPU takes a CPU minutes
            bench.experiment(CPU, "replaying on the CPU", OnCpu())
        if (
            facts.trial
            and facts.trial.comes_and_goes
            and not facts.trial.op.is_transfer
            and facts.outcome(CPU) == NONFINITE
        ):
            # The device did slip in our trace, but the step fails without it. That is the fault to explain.
            facts.side_fault, facts.trial = facts.trial, None
            bench.trace(OnCpu())
    if facts.origin is None and facts.outcome(REPLAY) == NONFINITE:
        _try_uncompiled(bench)
    if facts.device and not facts.has_faulty_op and facts.outcome(REPLAY) != NOT_RUN:
        audit(bench)
    # A step that failed in one replay and not in another has a fault that comes and goes, too.
    is_erratic = facts.device and facts.origin is None and facts.outcome(REPLAY) == NONFINITE and not facts.miscompiled
    if (facts.outcome(REPLAY) == FINITE or is_erratic) and not facts.has_faulty_op:
        _hunt(bench)
    try_other_kernels(bench)


def _try_origin(bench: Bench) -> None:
    origin, breakage = bench.facts.origin, bench.facts.breakage
    if origin and origin.op and breakage and breakage.kind not in (Kind.UNINITIALISED, Kind.WRITTEN):
        _try_op(bench, origin.op)
    elif origin and origin.given and origin.value.on_accelerator:
        _try_upload(bench, origin.value)


def _try_upload(bench: Bench, value: Value) -> None:
    """A bad weight or input on a device may have been sound when it left the host."""
    try:
        trial = bench.do("copying known values to the device", lambda: bench.lab.try_upload(value))
    except NotRun as reason:
        bench.record("upload", NOT_RUN, str(reason))
        return
    if trial.is_faulty:
        bench.facts.trial = trial
        _record_trial(bench, trial)
    else:
        bench.record("upload", FINITE, f"known values arrived whole {trial.runs} times")


def _try_op(bench: Bench, op: Op) -> None:
    try:
        trial = bench.do(f"running {op.name} again on the same inputs", lambda: bench.lab.try_op(op))
    except NotRun as reason:
        if bench.facts.device:
            bench.record(OP_ON_DEVICE, NOT_RUN, str(reason))
        return
    bench.facts.trial = trial
    if bench.facts.device or trial.is_faulty:
        _record_trial(bench, trial)


def _record_trial(bench: Bench, trial: Trial) -> None:
    bench.forget(OP_ON_DEVICE, OP_ON_CPU)
    detail = f"{trial.op.name}: broken in {trial.broken} of {trial.runs} runs on identical inputs"
    bench.record(OP_ON_DEVICE, NONFINITE if trial.broken else FINITE, detail + f"; {trial.detail}" * bool(trial.detail))
    if trial.cpu_sound is None:
        bench.record(OP_ON_CPU, NOT_RUN, f"{trial.op.kernel} has no kernel for the CPU")
    elif bench.facts.device:
        bench.record(OP_ON_CPU, FINITE if trial.cpu_sound else NONFINITE, "the same op and inputs")
    if trial.comes_and_goes:
        outcome = NOT_RUN if trial.reads_stale_memory is None else NONFINITE if trial.reads_stale_memory else FINITE
        detail = "the result follows what freed memory held" if trial.reads_stale_memory else "no effect"
        bench.record("poisoned_memory", outcome, "" if outcome == NOT_RUN else detail)


def audit(bench: Bench) -> None:
    seconds = bench.seconds_left * _AUDIT_SHARE
    try:
        result = bench.do("auditing each op against the CPU", lambda: bench.lab.audit(seconds))
    except NotRun as reason:
        bench.record(AUDIT, NOT_RUN, str(reason))
        return
    skipped = f"; not checked: {', '.join(result.unchecked)}" * bool(result.unchecked)
    if result.wrong is None:
        bench.record(AUDIT, FINITE if result.checked else NOT_RUN, f"{result.checked} ops agree with the CPU{skipped}")
    else:
        bench.record(AUDIT, NONFINITE, f"{result.wrong.name} disagrees with the CPU")
        _try_op(bench, result.wrong)


def _hunt(bench: Bench) -> None:
    seconds, most = bench.seconds_left * _HUNT_SHARE, _MOST_HUNTS["accelerator" if bench.facts.device else "cpu"]
    try:
        op, replays = bench.do("repeating each op of the step", lambda: bench.lab.hunt(seconds, most))
    except NotRun as reason:
        bench.record(REPEAT, NOT_RUN, str(reason))
        return
    if op is None:
        bench.record(REPEAT, FINITE, f"every op gave the same result {replays} more times")
        if bench.facts.device and bench.facts.same_loss:
            bench.facts.lone_gradient = bench.lab.lone_gradient()
    else:
        bench.record(REPEAT, NONFINITE, f"{op.name} gave two different results, within {replays} repeats")
        _try_op(bench, op)


def _try_uncompiled(bench: Bench) -> None:
    if bench.lab.advise(Uncompiled()) is None:
        return
    outcome = bench.experiment(UNCOMPILED, "replaying uncompiled", Uncompiled())
    if outcome is None or not outcome.finite:
        return
    try:
        # Compiled code draws other random numbers, so the difference must hold for fresh ones as well.
        for seed in range(1, _COMPILED_REPEATS + 1):
            compiled = bench.attempt("replaying compiled", AsItWas(seed))
            if compiled.finite or not bench.attempt("replaying uncompiled", Uncompiled(seed)).finite:
                bench.record("compiled", FINITE, "the difference does not hold with other random numbers")
                return
        bench.record("compiled", NONFINITE, f"{_COMPILED_REPEATS} more times")
        bench.facts.miscompiled, bench.facts.compiled_site = True, bench.lab.compiled_site()
        bench.facts.cured_loss = outcome.loss
        bench.facts.miscompiled_op = bench.do("compiling the suspect ops one by one", bench.lab.miscompiled_op)
    except NotRun as reason:
        bench.record("compiled_ops" if bench.facts.miscompiled else "compiled", NOT_RUN, str(reason))
    for name in bench.lab.optimisations() if bench.facts.miscompiled else ():
        outcome = bench.experiment(f"{name}_off", f"replaying without {name}", Uncompiled(only=name))
        if outcome is not None and outcome.finite:
            bench.facts.guilty_optimisation = name
            return


def try_other_kernels(bench: Bench) -> None:
    facts = bench.facts
    op = facts.guilty_op("backend")
    if op is None or facts.miscompiled or (facts.trial and facts.trial.comes_and_goes):
        return
    for kernel in bench.lab.other_kernels(op):
        outcome = bench.experiment(kernel.name, f"replaying with {kernel.name}", kernel)
        if outcome is not None and outcome.finite:
            facts.curing_kernel, facts.cured_loss = kernel, outcome.loss
            return
