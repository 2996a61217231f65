"""The script died because a distribution refused a finite value, such as a negative scale."""

from __future__ import annotations

import ast
import inspect
import traceback
from dataclasses import replace

from torch import Tensor, distributions, nn

from ...core.base.locations import Where
from ...core.detect.symptom import DOMAIN_ERROR
from ...core.patches import calls
from ...core.replay.results import Advice
from ..base import internals, measure
from ..base.code_templates import templates
from .bad_steps import BadSteps


def examine(bad_steps: BadSteps, error: BaseException) -> None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    seen = frames[-1].f_locals if frames and isinstance(error, ValueError) else {}
    owner, value = seen.get("self"), seen.get("value")
    if not (isinstance(owner, distributions.Distribution) and isinstance(value, Tensor) and measure.is_finite(value)):
        return
    valid, parameter, kind = seen.get("valid"), seen.get("param"), type(owner).__name__
    if not isinstance(valid, Tensor) or valid.all():
        return
    constraint = seen.get("constraint", seen.get("support"))
    refused = float(value.detach()[~valid].flatten()[0])
    is_negative = refused <= 0 and getattr(constraint, "lower_bound", None) == 0
    how = ("negative" if refused else "0") if is_negative else f"outside {constraint}"
    held = " It is a weight, which an update carried there." * isinstance(
        internals.base_of(value) if internals.base_of(value) is not None else value, nn.Parameter
    )
    what = f"{kind} rejected its {parameter or 'sample'}: {refused:.4g} is {how}.{held}".rstrip(".")
    where = _place_of(error)
    step = bad_steps.make(None, "forward", what, where)
    runner = bad_steps.session.examine(step.recorded, replace(step.symptom, kind=DOMAIN_ERROR), lambda runner: None)
    if is_negative and parameter and not hasattr(constraint, "upper_bound"):
        runner.facts.suggestions = [
            _keep_positive(where, type(owner), parameter),
            Advice(f"Learn the logarithm of the {parameter}, and exponentiate it."),
        ]
    bad_steps.session.conclude(runner)


def _place_of(error: BaseException) -> Where:
    """The frames of a traceback have run on since, so their own positions are of no use."""
    where, entry = Where(), error.__traceback__
    while entry is not None:
        position, entry = (entry.tb_frame.f_code, entry.tb_lasti), entry.tb_next
        where = internals.LOCATOR.of_position(position).or_else(where)
    return where


def _keep_positive(where: Where, kind: type, parameter: str) -> Advice:
    site, summary = where.site, f"Pass the {parameter} through softplus, which keeps it above 0."
    script, names = calls.own_script(site), list(inspect.signature(kind).parameters)
    made = calls.calls_at(script, site, [kind.__name__]) if script and site else []
    if script is None or len(made) != 1 or not isinstance(made[0], ast.Call):
        return Advice(summary)
    given = {**dict(zip(names, made[0].args)), **{str(each.arg): each.value for each in made[0].keywords}}
    template, imports = script.in_own_names("F.softplus({0})", templates().modules)
    edits = [*imports, *script.wrap(given[parameter], template)] if parameter in given else []
    return Advice(summary, edits=tuple(edits))
