"""Train again at a lower rate, where the update is part of a compiled step and its rate is out of reach."""

from __future__ import annotations

import contextlib
import math
import tempfile
import time
import weakref
from collections.abc import Container, Iterable
from typing import IO, Any, Callable, Dict, Tuple

import numpy as np

from ...core.base import free_space
from ...core.base.errors import NotRun
from ..base.nodes import Ending

# A run's first state is kept, for this, only up to these sizes: in memory, and in a file.
MOST_BYTES_KEPT, MOST_BYTES_FILED = 16 << 20, 256 << 20
State = Dict[int, Any]
Advance = Callable[[State], Tuple[Ending, State]]


class FirstState:
    """A large one waits in a nameless file, and so takes no memory."""

    def __init__(self, values: Iterable[tuple[int, Any]] = (), size: int = 0) -> None:
        """`values` is read only if they can be kept. `size` is their bytes."""
        self._held: State = dict(values) if size <= MOST_BYTES_KEPT else {}
        self._filed: dict[int, tuple[int | None, Any, tuple[int, ...]]] = {}
        if MOST_BYTES_KEPT < size <= MOST_BYTES_FILED:
            with contextlib.suppress(OSError):
                if free_space.disk_has_room(tempfile.gettempdir(), size):
                    self._file: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                    self._write(values)

    def _write(self, values: Iterable[tuple[int, Any]]) -> None:
        for key, data in values:
            if not isinstance(data, np.ndarray) or data.dtype.hasobject:
                self._held[key] = data
            elif not data.any():  # as an optimizer's slots are
                self._filed[key] = None, data.dtype, data.shape
            elif self._file.write(data.tobytes()) == data.nbytes:
                self._filed[key] = self._file.tell() - data.nbytes, data.dtype, data.shape

    def get(self, key: int) -> Any:
        """None if it was not kept."""
        if key not in self._filed:
            return self._held.get(key)
        start, dtype, shape = self._filed[key]
        if start is None:
            return np.zeros(shape, dtype)
        self._file.seek(start)
        return np.frombuffer(self._file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def train(
    advance: Advance, state: State, weights: Container[int], divisor: float, updates: int, deadline: float
) -> list[float]:
    """The common optimizers move a weight in proportion to the rate, so the move is divided in its place."""
    losses: list[float] = []
    while len(losses) <= updates and all(map(math.isfinite, losses[-1:])):
        if time.monotonic() > deadline:
            raise NotRun("the time budget ran out")
        ending, new = advance(state)
        if not ending.losses:
            raise NotRun("the step shows no loss")
        losses.append(sum(float(cell.data.sum()) for cell in ending.losses))
        state = {
            at: np.asarray(old + (new[at] - old) / divisor).astype(old.dtype) if at in weights else new[at]
            for at, old in state.items()
        }
    return losses
