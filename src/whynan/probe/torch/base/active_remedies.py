"""The remedies that wrap the script's calls. Those that are a setting or a kernel need nothing here."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

from torch import nn

from ...core.base.errors import NotRun
from . import compat

# How the name of a call to a compiled function begins.
COMPILED = "compiled "


class Unconvertible(NotRun):
    def __init__(self, casting: object, reason: str) -> None:
        super().__init__(reason)
        self.casting = casting


in_force = False
widenings: list[Any] = []
uncompiled: set[str] = set()
# By the class of an optimizer and the first group concerned: the highest learning rate.
rate_limits: dict[tuple[str, int], float] = {}
# Takes a widening out of force.
withdraw: Callable[[Unconvertible], None] | None = None


@compat.hidden_from_compiler
def around(name: str, module: nn.Module | None = None) -> contextlib.ExitStack:
    """The remedies are in force from now until the result is left."""
    with contextlib.ExitStack() as undo:
        if name.replace(COMPILED, "", 1) in uncompiled:
            undo.enter_context(compat.uncompiled())
        for widening in widenings:
            widening.meet(module)
            undo.enter_context(widening)
        return undo.pop_all()


def rates_of(optimizer: Any) -> list[Any]:
    """Of its groups, as its next update will take them."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    for (name, first), limit in rate_limits.items():
        if name == type(optimizer).__name__:
            rates[first:] = [min(max(rate, 0.0), limit) if isinstance(rate, float) else rate for rate in rates[first:]]
    return rates


@compat.hidden_from_compiler
def with_limited_rates(optimizer: Any) -> contextlib.ExitStack:
    """For the length of one update, so that a scheduler goes on from its own values."""
    undo = contextlib.ExitStack()
    for group, rate in zip(optimizer.param_groups, rates_of(optimizer)):
        if isinstance(rate, float):
            undo.callback(group.__setitem__, "lr", group["lr"])
            group["lr"] = rate
    return undo


def call(func: Any, name: str, args: Any, kwargs: dict[str, Any], module: nn.Module | None = None) -> Any:
    try:
        with around(name, module):
            return func(*args, **kwargs)
    except Unconvertible as refusal:
        # Half a backward pass has freed its graph and added its gradients, so it cannot run again.
        if name == "backward" or withdraw is None or refusal.casting not in widenings:
            raise
        withdraw(refusal)
    return call(func, name, args, kwargs, module)


compat.never_compile(call)
