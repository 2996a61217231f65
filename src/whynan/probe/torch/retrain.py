"""Test a lower learning rate: train again from the first weights, on the bad step's batch."""

from __future__ import annotations

import contextlib
import math
import time
from collections import defaultdict

import torch

from ..core.lab import NotRun, Outcome
from . import internals
from .optimizers import Optimizers
from .replay import Replay
from .sandbox import preserve_leaf

_FEWEST_UPDATES, _MOST_UPDATES = 20, 200


class Retraining:
    def __init__(self, replay: Replay, optimizers: Optimizers, updates: int) -> None:
        self._replay = replay
        self._optimizers = optimizers
        self._updates = min(max(2 * updates, _FEWEST_UPDATES), _MOST_UPDATES)
        self._blows_up: bool | None = None

    def attempt(self, divisor: float) -> Outcome:
        if self._blows_up is None:
            control = self._losses(1)
            self._blows_up = not max(map(abs, control)) < 100 * abs(control[0]) or not math.isfinite(control[-1])
        if not self._blows_up:
            raise NotRun("the present rate does not blow up on this one batch either")
        losses = self._losses(divisor)
        detail = f"loss {losses[0]:.4g} -> {losses[-1]:.4g} in {self._updates} updates on this batch"
        return Outcome(math.isfinite(losses[-1]) and losses[-1] < losses[0], detail, losses[-1])

    def _losses(self, divisor: float) -> list[float]:
        leaves = self._replay.program.leaves
        first_weights = self._optimizers.first_weights(leaves)
        losses: list[float] = []

        def closure() -> torch.Tensor:
            result = self._replay.run()
            if result.loss is None or time.monotonic() > self._replay.deadline:
                raise NotRun("the time budget ran out" if result.loss is not None else "the step has no single loss")
            losses.append(result.loss if result.finite else math.nan)
            if not result.finite:
                raise FloatingPointError
            for leaf, gradient in zip(leaves, result.gradients):
                leaf.grad = gradient
            return torch.tensor(result.loss)

        with contextlib.ExitStack() as undo, contextlib.suppress(FloatingPointError):
            optimizer = self._optimizers.owner_of(leaves)
            for weight, first in first_weights:
                preserve_leaf(weight, undo)
                weight.data = first.to(weight.device, copy=True)
            groups = [{**group, "lr": group["lr"] / divisor} for group in optimizer.param_groups]
            shell = internals.optimizer_shell(optimizer, groups, defaultdict(dict))
            try:
                for _ in range(self._updates):
                    shell.step(closure)
                closure()
            except (RuntimeError, TypeError, KeyError) as error:
                if "overflow" not in str(error):
                    raise NotRun(f"the optimizer could not be started afresh: {error}") from None
                losses.append(math.inf)
        return losses
