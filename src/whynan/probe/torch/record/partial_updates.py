"""After an update that left most of the weights alone, read only what it wrote."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..base import internals, measure

# A write through `.data` leaves no trace, and a table's norm drifts as its rows move.
_ALL_READ_EVERY = 100
_LARGE_TABLE = 1 << 20


def follows_gradients(optimizer: Optimizer) -> bool:
    """PyTorch's own optimizers, but for L-BFGS, pass over a weight with no gradient, and step by their rate."""
    return type(optimizer).__module__.startswith("torch.optim.") and type(optimizer).__name__ != "LBFGS"


class Touched:
    def __init__(self, optimizer: Optimizer) -> None:
        # Momentum goes on moving rows that are no longer in the gradient.
        self._has_momentum = any(group.get("momentum") for group in optimizer.param_groups)
        self._updates = 0
        # By a weight's id, its version and its norm when it was last read whole.
        self._known: dict[int, tuple[int, float]] = {}

    def norms_of(self, weights: Sequence[Tensor]) -> list[float]:
        known, self._updates = self._known, self._updates + 1
        if self._updates % _ALL_READ_EVERY == 0:
            known.clear()
        whole, tables, rows = [], [], []
        for weight in weights:
            gradient, last = weight.grad, known.get(id(weight))
            if last is not None and gradient is None and last[0] == _version_of(weight):
                continue
            if last is not None and gradient is not None and self._moves_by_rows(weight, gradient):
                tables.append(weight)
                rows.append(weight.detach().index_select(0, internals.rows_in(gradient)))
            else:
                whole.append(weight)
        _, norms = measure.read([], [*whole, *rows])
        self._remember(whole, norms)
        # Rows that are bad, or large beside the whole table, make its last norm worthless.
        outdated = [table for table, norm in zip(tables, norms[len(whole) :]) if not norm < known[id(table)][1] / 2]
        if outdated:
            self._remember(outdated, measure.read([], outdated)[1])
        return [known[id(weight)][1] for weight in weights]

    def _moves_by_rows(self, weight: Tensor, gradient: Tensor) -> bool:
        is_table = gradient.layout is torch.sparse_coo and type(weight) is nn.Parameter and not weight.is_sparse
        return is_table and gradient.sparse_dim() == 1 and weight.numel() >= _LARGE_TABLE and not self._has_momentum

    def _remember(self, weights: Sequence[Tensor], norms: Sequence[float]) -> None:
        for weight, norm in zip(weights, norms):
            self._known[id(weight)] = _version_of(weight), norm


def _version_of(weight: Tensor) -> int:
    """A lazy layer that has not run yet refuses to say."""
    return -1 if type(weight) is nn.UninitializedParameter else internals.version_of(weight)
