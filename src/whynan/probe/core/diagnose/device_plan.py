"""The experiments that tell a wrong kernel from a failing device, and both from a fault in the script."""

from __future__ import annotations

from ..base.errors import NotRun
from ..replay.changes import AsItWas, OnCpu, Uncompiled
from ..replay.protocols import CompilerChecks
from ..replay.results import OpCheck
from ..trace.failure_kinds import Kind
from ..trace.graph import Op, Value
from .facts import AUDIT, CPU, FINITE, NONFINITE, NOT_RUN, OP_ON_CPU, OP_ON_DEVICE, REPEAT, REPLAY, UNCOMPILED
from .runner import ExperimentRunner

# Shares of the time that is left. A fault that comes and goes is rare on a CPU, so there the search is short.
_CPU_SHARE = 0.25
_AUDIT_SHARE = 0.3
_SEARCH_SHARE = 0.5
_MOST_SEARCHES = {"cpu": 10, "accelerator": 3000}
_COMPILED_REPEATS = 3


def examine_device(runner: ExperimentRunner) -> None:
    facts = runner.facts
    try:
        facts.device = runner.recorded.accelerator()
    except NotRun:
        return
    _try_origin(runner)
    if facts.device and (facts.origin or facts.outcome(REPLAY) == NONFINITE):
        with runner.within(_CPU_SHARE):  # a step that fills a GPU takes a CPU minutes
            runner.experiment(CPU, "replaying on the CPU", OnCpu())
        if (
            facts.op_check
            and facts.op_check.comes_and_goes
            and not facts.op_check.op.is_transfer
            and facts.outcome(CPU) == NONFINITE
        ):
            # The device did slip in our trace, but the step fails without it. That is the fault to explain.
            facts.side_fault, facts.op_check = facts.op_check, None
            runner.trace(OnCpu())
    if facts.origin is None and facts.outcome(REPLAY) == NONFINITE:
        _try_uncompiled(runner)
    if facts.device and not facts.has_faulty_op and facts.outcome(REPLAY) != NOT_RUN:
        audit(runner)
    # A step that failed in one replay and not in another has a fault that comes and goes, too.
    is_erratic = facts.device and facts.origin is None and facts.outcome(REPLAY) == NONFINITE and not facts.miscompiled
    if (facts.outcome(REPLAY) == FINITE or is_erratic) and not facts.has_faulty_op:
        _find_flaky_op(runner)
    try_other_kernels(runner)


def _try_origin(runner: ExperimentRunner) -> None:
    origin, failure = runner.facts.origin, runner.facts.failure
    if origin and origin.op and failure and failure.kind not in (Kind.UNINITIALISED, Kind.WRITTEN):
        _try_op(runner, origin.op)
    elif origin and origin.given and origin.value.on_accelerator:
        _try_upload(runner, origin.value)


def _try_upload(runner: ExperimentRunner, value: Value) -> None:
    """A bad weight or input on a device may have been sound when it left the host."""
    try:
        op_check = runner.do("copying known values to the device", lambda: runner.device.try_upload(value))
    except NotRun as reason:
        runner.record("upload", NOT_RUN, str(reason))
        return
    if op_check.is_faulty:
        runner.facts.op_check = op_check
        _record_op_check(runner, op_check)
    else:
        runner.record("upload", FINITE, f"known values arrived intact {op_check.runs} times")


def _try_op(runner: ExperimentRunner, op: Op) -> None:
    try:
        op_check = runner.do(f"running {op.name} again on the same inputs", lambda: runner.device.try_op(op))
    except NotRun as reason:
        if runner.facts.device:
            runner.record(OP_ON_DEVICE, NOT_RUN, str(reason))
        return
    runner.facts.op_check = op_check
    if runner.facts.device or op_check.is_faulty:
        _record_op_check(runner, op_check)


def _record_op_check(runner: ExperimentRunner, op_check: OpCheck) -> None:
    runner.forget(OP_ON_DEVICE, OP_ON_CPU)
    detail = f"{op_check.op.name}: broken in {op_check.broken} of {op_check.runs} runs on identical inputs"
    runner.record(
        OP_ON_DEVICE, NONFINITE if op_check.broken else FINITE, detail + f"; {op_check.detail}" * bool(op_check.detail)
    )
    if op_check.cpu_sound is None:
        runner.record(OP_ON_CPU, NOT_RUN, f"{op_check.op.kernel} has no kernel for the CPU")
    elif runner.facts.device:
        runner.record(OP_ON_CPU, FINITE if op_check.cpu_sound else NONFINITE, "the same op and inputs")
    if op_check.comes_and_goes:
        outcome = (
            NOT_RUN if op_check.reads_stale_memory is None else NONFINITE if op_check.reads_stale_memory else FINITE
        )
        detail = "the result depends on what freed memory held" if op_check.reads_stale_memory else "no effect"
        runner.record("poisoned_memory", outcome, "" if outcome == NOT_RUN else detail)


def audit(runner: ExperimentRunner) -> None:
    seconds = runner.seconds_left * _AUDIT_SHARE
    try:
        result = runner.do("auditing each op against the CPU", lambda: runner.device.audit(seconds))
    except NotRun as reason:
        runner.record(AUDIT, NOT_RUN, str(reason))
        return
    skipped = f"; not checked: {', '.join(result.unchecked)}" * bool(result.unchecked)
    if result.wrong is None:
        runner.record(AUDIT, FINITE if result.checked else NOT_RUN, f"{result.checked} ops agree with the CPU{skipped}")
    else:
        runner.record(AUDIT, NONFINITE, f"{result.wrong.name} disagrees with the CPU")
        _try_op(runner, result.wrong)


def _find_flaky_op(runner: ExperimentRunner) -> None:
    seconds, most = runner.seconds_left * _SEARCH_SHARE, _MOST_SEARCHES["accelerator" if runner.facts.device else "cpu"]
    try:
        op, replays = runner.do("repeating each op of the step", lambda: runner.recorded.find_flaky_op(seconds, most))
    except NotRun as reason:
        runner.record(REPEAT, NOT_RUN, str(reason))
        return
    if op is None:
        runner.record(REPEAT, FINITE, f"every op gave the same result {replays} more times")
        if runner.facts.device and runner.facts.same_loss and runner.facts.can_check_ops:
            runner.facts.lone_gradient = runner.device.lone_gradient()
    else:
        runner.record(REPEAT, NONFINITE, f"{op.name} gave two different results, within {replays} repeats")
        _try_op(runner, op)


def _try_uncompiled(runner: ExperimentRunner) -> None:
    compiler = runner.recorded
    if compiler.advise(Uncompiled()) is None or not isinstance(compiler, CompilerChecks):
        return
    outcome = runner.experiment(UNCOMPILED, "replaying uncompiled", Uncompiled())
    if outcome is None or not outcome.finite:
        return
    try:
        # Compiled code draws other random numbers, so the difference must hold for fresh ones as well.
        for seed in range(1, _COMPILED_REPEATS + 1):
            compiled = runner.attempt("replaying compiled", AsItWas(seed))
            if compiled.finite or not runner.attempt("replaying uncompiled", Uncompiled(seed)).finite:
                runner.record("compiled", FINITE, "the difference does not hold with other random numbers")
                return
        runner.record("compiled", NONFINITE, f"{_COMPILED_REPEATS} more times")
        runner.facts.miscompiled, runner.facts.compiled_site = True, compiler.compiled_site()
        runner.facts.cured_loss = outcome.loss
        runner.facts.miscompiled_op = runner.do("compiling the suspect ops one by one", compiler.miscompiled_op)
    except NotRun as reason:
        runner.record("compiled_ops" if runner.facts.miscompiled else "compiled", NOT_RUN, str(reason))
    for name in compiler.optimisations() if runner.facts.miscompiled else ():
        outcome = runner.experiment(f"{name}_off", f"replaying without {name}", Uncompiled(only=name))
        if outcome is not None and outcome.finite:
            runner.facts.faulty_optimisation = name
            return


def try_other_kernels(runner: ExperimentRunner) -> None:
    facts = runner.facts
    op = facts.faulty_op("backend")
    if op is None or facts.miscompiled or not facts.can_check_ops or (facts.op_check and facts.op_check.comes_and_goes):
        return
    for kernel in runner.device.other_kernels(op):
        outcome = runner.experiment(kernel.name, f"replaying with {kernel.name}", kernel)
        if outcome is not None and outcome.finite:
            facts.curing_kernel, facts.cured_loss = kernel, outcome.loss
            return
