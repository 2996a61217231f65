"""Make a change something to apply: edits of the user's source, or else a remedy."""

from __future__ import annotations

from dataclasses import replace

from ..base import source
from ..base.locations import Site
from ..patches import calls, settings, stable_forms
from ..patches.syntax import Edit, Script
from ..replay import changes
from ..replay.guards import bound_for
from ..replay.results import Advice
from .facts import Facts
from .runner import ExperimentRunner

_STABLE = {
    "softplus": "Use softplus, which is the same formula and does not overflow",
    "log_sigmoid": "Take the log-sigmoid of the logits, which is the same formula and does not round to log(0)",
    "log_softmax": "Use a log-softmax, which is the same formula and does not round to log(0)",
    "logsumexp": "Use logsumexp, which is the same formula and does not overflow",
}


def scripts_of(facts: Facts) -> list[Script]:
    op = facts.origin.op if facts.origin else None
    return settings.scripts_of(
        (facts.symptom.site, facts.symptom.update_site, facts.set_up.made_at, op.site if op else None)
    )


def script_clips(facts: Facts) -> bool:
    return settings.clips_gradients(scripts_of(facts))


def applicable(advice: Advice, change: changes.Change, runner: ExperimentRunner) -> Advice | None:
    """None if the source does not have what the change would replace."""
    templates = runner.recorded.templates
    if isinstance(change, changes.StableForm):
        found = stable_forms.rewrite(change.site, templates.stable, templates.modules)
        return found and Advice(f"{_STABLE[found[0]]}, at {change.site}.", edits=tuple(found[2]))
    edits = advice.edits or tuple(_edits_for(change, runner))
    return replace(advice, edits=edits, remedy=None if edits else runner.remedy_of(change, advice))


def _edits_for(change: changes.Change, runner: ExperimentRunner) -> list[Edit]:
    facts, templates = runner.facts, runner.recorded.templates
    if isinstance(change, changes.GuardOp) and (bound := bound_for(change.op, change.variant)):
        alike = [op for op in runner.ops if op.kind == change.op.kind and op.forward is None]
        sites = dict.fromkeys(op.inner_site for op in (alike if change.everywhere else [change.op]))
        expression = templates.of_bound(bound)
        edits = [
            site and calls.wrap_operand(site, bound.calls, bound.operand, expression, templates.modules)
            for site in sites
        ]
        return list(dict.fromkeys(edit for each in edits for edit in each or ())) if all(edits) else []
    if isinstance(change, changes.SwapDtype):
        return settings.to_bfloat16(scripts_of(facts))
    if isinstance(change, changes.LowerRate):
        update = source.text_of(site) if (site := facts.symptom.update_site) else ""
        return settings.lower_rate(scripts_of(facts), facts.set_up.base_rate, change.divisor, update)
    if isinstance(change, changes.OptimizerEpsilon):
        return calls.set_keyword(
            facts.set_up.made_at, [facts.set_up.optimizer], "eps", f"{change.value:g}".replace("0.0001", "1e-4")
        )
    if isinstance(change, changes.FiniteMasks) and facts.origin is not None:
        mask = facts.origin.mask or facts.origin.value
        sites_of_mask: list[Site | None] = [mask.producer.inner_site if mask.producer else facts.collate_site]
        return settings.finite_masks(filter(None, sites_of_mask), "-1e4" if mask.dtype == "float16" else "-1e9")
    return []
