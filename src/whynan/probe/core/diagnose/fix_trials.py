"""Try each candidate fix, and rank them. `verified` promises that a user who takes the fix will train on."""

from __future__ import annotations

from dataclasses import replace

from ..base.errors import NotRun
from ..patches.syntax import preview
from ..replay import changes
from ..replay.protocols import Reruns
from ..replay.results import Advice, Outcome
from . import fix_edits, fixes, onset_fixes
from .facts import MACHINE_CAUSES, Facts, Fix
from .rules.table import decide, is_of_onset
from .runner import ExperimentRunner

# By which a fix may move the loss of a step that did not need it.
_MOST_DRIFT = 0.05
_KEEP_THE_MEANING = (changes.GuardOp, changes.StableForm, changes.FiniteMasks)
_OF_THE_DATA = (changes.WithoutSamples, changes.FillInputs)
_TRAINED_WITH = (*_KEEP_THE_MEANING, changes.Upcast, changes.SwapDtype, changes.FillInputs, changes.Standardised,
                 changes.OptimizerEpsilon)  # fmt: skip


def try_fixes(runner: ExperimentRunner) -> None:
    facts, verdict = runner.facts, decide(runner.facts)
    found = [*fixes.leaving_out(facts), *(_fix_of(advice, is_verified=True) for advice in onset_fixes.cures(runner))]
    facts.fixes = found = found if verdict.cause == "data" or is_of_onset(verdict) else []
    if not is_of_onset(verdict) or (verdict.cause == "divergence" and not found):
        found += filter(None, (_climb(runner, ladder) for ladder in fixes.ladders(verdict.cause, facts)))
    is_clipped = facts.set_up.clips or fix_edits.script_clips(facts)
    found += map(_fix_of, facts.suggestions)
    if verdict.cause in MACHINE_CAUSES or not any(fix.verified and fix.edits for fix in found):
        found += fixes.untried(verdict.cause, facts, is_clipped)
    found.sort(
        key=lambda fix: (
            fix.tried and not fix.verified,
            not (fix.edits or fix.remedy),
            not (fix.verified or fixes.leaves_out(fix)),
            not (fix.edits or fixes.leaves_out(fix)),
        )
    )


def _fix_of(advice: Advice, is_verified: bool = False) -> Fix:
    code = preview(advice.edits) if advice.edits else advice.code
    edits = [edit._asdict() for edit in advice.edits] or None
    return Fix(advice.summary, code, is_verified, is_verified, advice.detail, advice.remedy, edits)


def _climb(runner: ExperimentRunner, ladder: list[changes.Change]) -> Fix | None:
    first = None
    for change in ladder:
        advice = runner.recorded.advise(change)
        advice = advice and fix_edits.applicable(advice, change, runner)
        if advice is None:
            continue
        fix = _fix_of(advice)
        try:
            outcome = runner.attempt("trying a fix", change)
        except NotRun as reason:
            # An edit that could not even run is not one to offer.
            keeps = isinstance(change, (changes.LowerRate, changes.OptimizerEpsilon)) or runner.seconds_left <= 0
            first = first or replace(fix, detail=str(reason), edits=fix.edits if keeps else None, remedy=None)
            continue
        try:
            objection = _objection(runner, change, outcome)
        except NotRun as reason:
            return replace(fix, detail=f"the bad step is fine with it, but training with it was not tried: {reason}")
        if objection is None and isinstance(change, _OF_THE_DATA) and not (fix.edits or fix.remedy):
            return replace(fix, detail="the bad step is fine with it, but the rest of the data was not checked")
        if objection is None:
            return replace(fix, tried=not advice.is_untried, verified=not advice.is_untried, detail=outcome.detail)
        first = first or replace(fix, tried=True, detail=objection)
    return first


def _objection(runner: ExperimentRunner, change: changes.Change, outcome: Outcome) -> str | None:
    facts, recorded = runner.facts, runner.recorded
    if not outcome.finite:
        return outcome.detail
    if not isinstance(change, _TRAINED_WITH):
        return None
    if unusual := facts.growth.usual.objection(outcome.loss, outcome.gradient_norm):
        return f"it leaves {unusual}"
    if moved := _drift(change, facts.wide_loss if facts.curing_dtype else None, outcome.loss):
        return f"it moves the loss by {moved:.0%} from that in {facts.curing_dtype}"
    if not isinstance(recorded, Reruns):
        return None
    trial = runner.do("training with a fix", lambda: recorded.train_with(change))
    if moved := _drift(change, *trial.sound_step):
        return f"it moves the loss of a good step by {moved:.0%}"
    return _first_unusual(facts, trial.steps)


def _drift(change: changes.Change, without: float | None, with_it: float | None) -> float:
    if not isinstance(change, _KEEP_THE_MEANING) or without is None or with_it is None:
        return 0.0
    moved = abs(with_it - without) / max(abs(without), 1e-3)
    return moved if moved > _MOST_DRIFT else 0.0


def _first_unusual(facts: Facts, steps: list[tuple[float | None, float | None]]) -> str | None:
    for number, (loss, gradient_norm) in enumerate(steps):
        if unusual := facts.growth.usual.objection(loss, gradient_norm):
            return f"after {number} updates it gives {unusual}"
    return None
