"""Changes in PyTorch's words."""

from __future__ import annotations

from dataclasses import replace

from torch import nn

from ...core.diagnose.fix_text import at_guarded_op
from ...core.patches import calls as edits
from ...core.replay.changes import GuardOp
from ...core.replay.results import Advice
from ..base import compat
from ..base.active_remedies import COMPILED
from ..record.calls import Call
from ..replay.sandbox import World
from .experiments.guards import ATTENTION_WITHOUT_WEIGHTS, Guard


def of_replacement(change: GuardOp, guard: Guard, world: World) -> Advice | None:
    """For a guard that changes the call itself."""
    site, names = change.op.inner_site, guard.calls
    advice = at_guarded_op(change, guard.advice, str(guard.example))
    if guard is ATTENTION_WITHOUT_WEIGHTS:
        attention = (each for each in world.called() if isinstance(each, nn.MultiheadAttention))
        if change.op.module not in [world.path_of(each) for each in attention]:
            return None
    if change.everywhere or site is None:
        return advice
    if guard.keyword is not None:
        is_module = guard is ATTENTION_WITHOUT_WEIGHTS
        return replace(advice, edits=tuple(edits.set_keyword(site, None if is_module else names, *guard.keyword)))
    return replace(
        advice,
        edits=tuple(edits.wrap_operand(site, names, guard.operand, guard.expression, {})) if guard.expression else (),
    )


def leave_uncompiled(calls: list[Call]) -> Advice | None:
    names = list(dict.fromkeys(call.name.replace(COMPILED, "", 1) for call in calls))
    if not names:
        return None
    return Advice(f"Leave {', '.join(names)} uncompiled.", f"{compat.HOW_TO_LEAVE_UNCOMPILED}  # or drop torch.compile")
