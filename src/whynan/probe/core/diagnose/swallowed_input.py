"""Test a NaN or Inf of the batch as the cause, where the trail ends elsewhere.

An op can turn it into finite numbers, as a max-pool or a sigmoid does. A later op then fails on those.
"""

from __future__ import annotations

from ..base.errors import NotRun
from ..replay.changes import FillInputs, WithoutSamples
from ..trace import plot_data
from ..trace.graph import Op
from ..trace.origin import Origin, swallowed_behind
from .facts import FINITE
from .runner import ExperimentRunner

FILLED_INPUTS = "filled_inputs"


def blame(runner: ExperimentRunner, origin: Origin) -> Origin:
    """The origin to go on with. It is the batch only if the experiments agree with the trace."""
    facts = runner.facts
    for source, swallower in swallowed_behind(origin, facts.failure.operands) if facts.failure else ():
        try:
            if not _is_cause(runner, source):
                continue
        except NotRun:
            break
        runner.record(FILLED_INPUTS, FINITE, _story(source, swallower, origin))
        facts.origin, facts.failure, facts.draw = source, None, None
        facts.is_in_loss = facts.is_in_loop = False
        facts.magnitudes = plot_data.magnitudes(runner.ops, source)
        return source
    return origin


def _is_cause(runner: ExperimentRunner, source: Origin) -> bool:
    """Those samples may have another fault too, so the step must also be sound with only their bad values changed."""
    batch = runner.do("looking at the batch", runner.recorded.batch)
    samples = batch.nonfinite.get(source.given.name, []) if source.given else []
    can_replace = 0 < len(samples) < batch.size
    if can_replace and not runner.attempt("replaying without suspect samples", WithoutSamples(tuple(samples))).finite:
        return False
    return runner.attempt("replaying with the batch's bad values filled in", FillInputs()).finite


def _story(source: Origin, swallower: Op, origin: Origin) -> str:
    failed = origin.op.subject.name if origin.op else "a later op"
    bad = "NaN" if source.value.nan else "Inf"
    return f"as it was, {swallower.subject.name} turned the {bad} into finite numbers, on which {failed} failed"
