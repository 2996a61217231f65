"""Which inputs hold no data: the step's own random draws, and tables such as a noise schedule."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from typing import Any, Dict, NamedTuple, Tuple

from torch import Tensor

from ...core.base.locations import Where
from ..base import internals
from .calls import Call, Held

_RANGES = frozenset({"arange", "linspace", "logspace"})
_CONSTANTS = frozenset({*_RANGES, "ones", "zeros", "full", "empty", "eye"})
_FILLS = frozenset({"uniform_", "normal_", "exponential_", "bernoulli_", "random_"})
_DRAWS = frozenset({
    *_FILLS, "rand", "randn", "rand_like", "randn_like", "randint_like", "normal", "bernoulli", "multinomial",
})  # fmt: skip
_MOST_TABLES, _MOST_INDEX_DRAWS, _MOST_INDICES = 4096, 8, 1 << 16


class Made(NamedTuple):
    """How a tensor that holds no data came to be."""

    order: int
    drawn_at: Where | None


# By the number of a memory and its version.
_Known = Dict[Tuple[int, int], Made]


class Chance:
    def __init__(self) -> None:
        self.setup_ended_at = math.inf
        self._tables: _Known = {}
        # A memory's number is not reused while it is held weakly.
        self._reserved: list[Any] = []
        self._indices: deque[tuple[Tensor, int, Where]] = deque(maxlen=_MOST_INDEX_DRAWS)

    def note_setup(self, call: Call) -> None:
        """What is drawn or allocated before training may be the data set, so only what comes of a range counts."""
        is_table = _reads_only(call, call.held, self._tables) if call.held else call.name in _RANGES
        if is_table and call.name not in _DRAWS and len(self._reserved) < _MOST_TABLES:
            for result in call.results.values():
                self._tables[result.memory, result.version] = Made(call.order, None)
                self._reserved.append(internals.storage_of(result.tensor))

    def note_indices(self, drawn: Tensor, order: int, where: Where) -> None:
        if drawn.numel() <= _MOST_INDICES:
            self._indices.append((drawn, order, where))

    def among_inputs(self, users: Iterable[Call], recorded: Iterable[Call]) -> dict[Held, Made]:
        """The `recorded` calls are in order."""
        known = dict(self._tables)
        for drawn, order, where in list(self._indices):
            if order > self.setup_ended_at:
                known[internals.memory_of(drawn)[0], 0] = Made(order, where)
        for call in (call for call in recorded if call.order > self.setup_ended_at):
            reads = call.held[1:] if _takes_only_a_shape(call.name) else call.held
            if _reads_only(call, reads, known) and (call.held or call.name in _CONSTANTS | _DRAWS):
                earlier = next(filter(None, (known[held.memory, held.version].drawn_at for held in reads)), None)
                made = Made(call.order, call.where if call.name in _DRAWS else earlier)
                for result in call.results.values():
                    if call.writes or not any(result.memory == held.memory for held in call.held):
                        known[result.memory, result.version] = made
        return {
            held: known[held.memory, held.version] for call in users for held in call.held if _is_in(known, held, call)
        }


def _takes_only_a_shape(name: str) -> bool:
    return name.endswith("_like") or name in ("new_ones", "new_zeros", "new_full", "new_empty")


def _reads_only(call: Call, reads: list[Held], known: _Known) -> bool:
    return not (call.opaque or call.links) and all(_is_in(known, held, call) for held in reads)


def _is_in(known: _Known, held: Held, reader: Call) -> bool:
    made = known.get((held.memory, held.version))
    return made is not None and made.order < reader.order and not held.tensor.requires_grad
