"""State that the bad step itself has corrupted, such as a codebook or a memory bank that its forward pass writes.

No copy was kept of it, so a replay finds it bad from the start, and would blame it or fail every fix over it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any, Callable

from torch import Tensor, nn

from ...core.base.errors import NotRun
from ..base import internals, measure
from .intervention import Intervention, Result
from .replay import Replay


def rewind(replay: Replay, was_read_corrupted: Callable[[Tensor], bool]) -> bool:
    """If the step fails from ordinary values too, and corrupts them all again, every later replay starts from those."""
    places = [
        (module, name, corrupted)
        for module in replay.world.modules
        for name, tensors in _holdings(module)
        if (corrupted := list(filter(was_read_corrupted, tensors)))
    ]
    if not places:
        return False
    replay.rewound = [tensor for _, _, corrupted in places for tensor in corrupted]
    op_check, is_own_work = _SpoilsAgain([(module, name) for module, name, _ in places]), False
    try:
        is_own_work = not replay.run(op_check).finite and op_check.corrupted_all
    except NotRun:
        pass
    finally:
        if not is_own_work:
            replay.rewound = []
    return is_own_work


class _SpoilsAgain(Intervention):
    keeps_gradients = False

    def __init__(self, places: list[tuple[nn.Module, str]]) -> None:
        self._places = places
        self.corrupted_all = False

    def end(self, result: Result) -> None:
        """By name, since the step may have put a new tensor in the old one's place."""
        self.corrupted_all = not any(
            all(map(measure.is_finite, dict(_holdings(module)).get(name, ()))) for module, name in self._places
        )


def _holdings(module: nn.Module) -> Iterator[tuple[str, list[Tensor]]]:
    _, parameters, buffers = internals.members_of(module)
    for name, value in (*parameters.items(), *buffers.items(), *vars(module).items()):
        if value is not parameters and value is not buffers:
            yield name, [each for each in _members(value) if type(each) in (Tensor, nn.Parameter)]


def _members(value: Any) -> Any:
    return value.values() if type(value) is dict else value if type(value) in (list, tuple, deque) else (value,)
