"""Programs for an update that corrupted a weight. The old weight is gone by then, so other values stand in for it."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ...core.base.locations import Where
from ...core.trace.graph import Input, Role
from ..base import compat, internals, measure
from ..base.ordinary_values import ordinary_where_lost
from .calls import WRITTEN, Call, Link
from .program import Program
from .tape import Tape

# The slots of PyTorch's optimizers that a square root is taken of.
_SUMS_OF_SQUARES = frozenset({"exp_avg_sq", "max_exp_avg_sq", "square_avg", "acc_delta", "sum"})


class Update:
    """One optimizer's update of one weight, as a function of tensors."""

    def __init__(self, optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> None:
        self.optimizer = optimizer
        self.settings = {name: value for name, value in group.items() if name != "params"}
        # The plain implementation shows its ops one by one.
        self.settings.update({name: False for name in ("foreach", "fused", "capturable") if name in group})
        self.overrides: dict[str, Any] = {}

    def __call__(self, weight: Tensor, gradient: Tensor, state: dict[str, Any]) -> Tensor:
        weight.grad = gradient
        group = {**self.settings, **self.overrides, "params": [weight]}
        internals.optimizer_shell(self.optimizer, [group], defaultdict(dict, {weight: state})).step()
        return weight


def of_optimizer(
    tape: Tape,
    optimizer: torch.optim.Optimizer,
    weight: Tensor,
    where: Where,
    keep_state: bool,
    state_was_bad: bool = False,
    was_zero: bool = False,
) -> Program:
    """Without `keep_state`, the update is the first. A later one is repeated from the state that it left."""
    group = next(group for group in optimizer.param_groups if any(member is weight for member in group["params"]))
    state = dict(optimizer.state.get(weight, {})) if keep_state else {}
    if not state_was_bad:
        state = {name: _finite(value) for name, value in state.items()}
    call = Call(Update(optimizer, group), f"{type(optimizer).__name__}.step", 0, where, grad_enabled=False)
    old_weight = _finite(weight) if was_zero else ordinary_where_lost(weight)
    call.template = tape.capture(((old_weight, weight.grad, state), {}), call)
    call.in_graph = False
    slots = {
        id(value): Input(Role.SLOT, str(name), is_negative_square=state_was_bad and _is_negative_square(name, value))
        for name, value in state.items()
    }
    return Program([call], goal=Link(call, 0), is_update=True, slots=slots)


def has_negative_squares(optimizer: torch.optim.Optimizer) -> bool:
    return any(
        _is_negative_square(*slot)
        for state in optimizer.state.values()
        if isinstance(state, dict)
        for slot in state.items()
    )


def _is_negative_square(name: Any, slot: Any) -> bool:
    values = measure.floats_of(slot) if name in _SUMS_OF_SQUARES and isinstance(slot, Tensor) else None
    return values is not None and not values.is_complex() and compat.bounds_of(values)[0] < 0


def of_last_write(tape: Tape, tensor: Tensor) -> Program | None:
    """For an update or a change of gradients that the script wrote by hand."""
    call = tape.recent_calls.last_write(tensor)
    if call is None or not call.held:
        return None
    program = Program([call], goal=Link(call, WRITTEN if WRITTEN in call.results else 0), is_update=True)
    program.add_preparation(tape.recent_calls)
    return program


def _finite(value: Any) -> Any:
    return value.detach().nan_to_num(0, 0, 0) if isinstance(value, Tensor) and value.is_floating_point() else value
