"""Train again from the first weights, with a fresh optimizer."""

from __future__ import annotations

import contextlib
import math
import time
from collections import defaultdict

import torch

from ....core.base.errors import NotRun
from ...base import internals
from ...record.optimizers import Optimizers
from ...replay.replay import Replay
from ...replay.sandbox import preserve_leaf


def train_afresh(replay: Replay, optimizers: Optimizers, divisor: float, updates: int) -> list[float]:
    leaves = replay.program.leaves
    first_weights = optimizers.first_weights(leaves)
    losses: list[float] = []

    def closure() -> torch.Tensor:
        result = replay.run()
        if result.loss is None or time.monotonic() > replay.deadline:
            raise NotRun("the time budget ran out" if result.loss is not None else "the step has no single loss")
        losses.append(result.loss if result.finite else math.nan)
        if not result.finite:
            raise FloatingPointError
        for leaf, gradient in zip(leaves, result.gradients):
            leaf.grad = gradient
        return torch.tensor(result.loss)

    with contextlib.ExitStack() as undo, contextlib.suppress(FloatingPointError):
        optimizer = optimizers.owner_of(leaves)
        for weight, first in first_weights:
            preserve_leaf(weight, undo)
            weight.data = first.to(weight.device, copy=True)
        groups = [{**group, "lr": group["lr"] / divisor} for group in optimizer.param_groups]
        shell = internals.optimizer_shell(optimizer, groups, defaultdict(dict))
        try:
            for _ in range(updates):
                shell.step(closure)
            closure()
        except (RuntimeError, TypeError, KeyError) as error:
            if "overflow" not in str(error):
                raise NotRun(f"the optimizer could not be reset: {error}") from None
            losses.append(math.inf)
    return losses
