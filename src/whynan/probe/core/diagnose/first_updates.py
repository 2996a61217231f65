"""A rate that blows a run up at once leaves no history of growth, so training again has to show it."""

from __future__ import annotations

from dataclasses import replace

from ..base.errors import NotRun
from ..replay.changes import LowerRate
from .facts import FINITE, LOWER_RATE, NONFINITE, NOT_RUN
from .rules.first_updates import is_suspected
from .rules.table import decide
from .runner import ExperimentRunner

_DIVISORS = 10, 100, 1000


def try_lower_rates(runner: ExperimentRunner) -> None:
    facts = runner.facts
    verdict = decide(facts)
    is_settled = verdict.cause in ("data", "state") or verdict.rule == "divergence.blow-up"
    if is_settled or not is_suspected(facts):
        return
    try:
        for divisor in _DIVISORS:
            outcome = runner.attempt("training again at a lower rate", LowerRate(divisor))
            if outcome.finite:
                facts.growth = replace(facts.growth, is_cured_by_lower_rate=True)
                break
    except NotRun as reason:
        runner.record(LOWER_RATE, NOT_RUN, str(reason))
        return
    runner.record(LOWER_RATE, FINITE if outcome.finite else NONFINITE, f"divided by {divisor}: {outcome.detail}")
