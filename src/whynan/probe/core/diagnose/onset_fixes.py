"""What a rerun from before the onset was sound with, as something to apply."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from typing import Any

from ..patches import calls, settings
from ..patches.syntax import Edit, name_of, written
from ..replay.changes import Rerun
from ..replay.results import Advice
from .facts import Facts
from .fix_edits import scripts_of
from .runner import ExperimentRunner


def cures(runner: ExperimentRunner) -> Iterator[Advice]:
    facts, set_up = runner.facts, runner.facts.set_up
    for cure in facts.cures:
        if cure.highest_rate is not None:
            remedy, edits = rate_remedy(facts, cure), _lower_rate(facts, cure)
            summary = f"Lower the learning rate to {cure.highest_rate:g}." if edits else remedy["summary"]
            yield Advice(summary, edits=tuple(edits), remedy=None if edits else remedy)
        elif cure.in_train_mode:
            yield Advice("Call train() again after eval().", "model.train()", tuple(_train_mode(facts)))
        elif cure.epsilon is not None:
            edits = calls.set_keyword(set_up.made_at, [set_up.optimizer], "eps", written(cure.epsilon))
            summary = "Give the optimizer an epsilon that float16 can hold. Float32 master weights are safer still."
            yield Advice(summary, f"eps={written(cure.epsilon)}", tuple(edits))
        elif cure.clip is not None:
            summary = f"Clip the gradient norm at {cure.clip:g}, so that no one batch can derail training."
            yield Advice(summary, edits=tuple(_clipping(facts, cure.clip)))


def rate_remedy(facts: Facts, cure: Rerun) -> dict[str, Any]:
    rate, optimizer = cure.highest_rate or math.inf, facts.set_up.optimizer
    remedy: dict[str, Any] = {"action": "limit_rate", "framework": facts.framework, "name": optimizer}
    if rate == math.inf:
        return {
            **remedy,
            "summary": "Keep the learning rate from going negative. Give the schedule the run's real length.",
        }
    group = {"group": len(facts.set_up.rates) - 1} if cure.only_new_weights and len(facts.set_up.rates) > 1 else {}
    whose = "the weights that were added" if group else optimizer
    return {**remedy, **group, "rate": rate, "summary": f"Keep the learning rate of {whose} at {rate:g} or less."}


def _lower_rate(facts: Facts, cure: Rerun) -> list[Edit]:
    """Only where the rate that is written is the highest of the schedule."""
    set_up, rate = facts.set_up, cure.highest_rate or math.inf
    base = set_up.base_rate
    if base is None or rate == math.inf or base < max(set_up.rates) or "group" in rate_remedy(facts, cure):
        return []
    edits = settings.lower_rate(scripts_of(facts), base, base / rate)
    script = calls.own_script(set_up.made_at)
    if edits or script is None or set_up.made_at is None:
        return edits
    made = calls.calls_at(script, set_up.made_at, [set_up.optimizer])
    takes_default = all(
        isinstance(c, ast.Call) and len(c.args) == 1 and "lr" not in [k.arg for k in c.keywords] for c in made
    )
    return calls.set_keyword(set_up.made_at, [set_up.optimizer], "lr", written(rate)) if takes_default else []


def _train_mode(facts: Facts) -> list[Edit]:
    site = facts.set_up.model_called_at
    script = calls.own_script(site)
    if script is None or site is None:
        return []
    called = [node for node in script.at(site, script.nodes) if isinstance(node, ast.Call)]
    statement = script.statement_at(site.line)
    if len(called) != 1 or statement is None or not isinstance(called[0].func, (ast.Name, ast.Attribute)):
        return []
    return script.insert(statement, [f"{script.text(called[0].func)}.train()"])


def _clipping(facts: Facts, limit: float) -> list[Edit]:
    """Before a plain `optimizer.step()`. Under a loss scaler the gradients would have to be unscaled first."""
    made_at, site = facts.set_up.made_at, facts.symptom.update_site
    script = calls.own_script(site)
    if script is None or site is None or made_at is None or made_at.file != site.file:
        return []
    steps, made = calls.calls_at(script, site, ["step"]), calls.calls_at(script, made_at, [facts.set_up.optimizer])
    weights = getattr(made[0], "args", [])[:1] if len(made) == len(steps) == 1 else []
    if not weights or name_of(weights[0]) != "parameters" or getattr(steps[0], "args", None):
        return []
    statement = script.statement_at(site.line)
    if statement is None or script.scope_of(made[0]) is not script.scope_of(statement):
        return []
    function, imports = script.in_own_names("nn.utils.clip_grad_norm_", {"nn": "torch.nn"})
    inserted = script.insert(statement, [f"{function}({script.text(weights[0])}, {float(limit)})"])
    return [*imports, *inserted] if inserted else []
