"""A policy's distribution makes two dozen calls for each action, and none of them can reach a gradient."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch import distributions

from ..base import compat
from .tape import Tape

_METHODS = "__init__", "sample", "rsample", "log_prob", "entropy"


def methods_of_distributions() -> Iterator[tuple[type, str]]:
    for kind in vars(distributions).values():
        if isinstance(kind, type) and issubclass(kind, distributions.Distribution):
            yield from ((kind, name) for name in _METHODS if name in vars(kind))


def unrecorded_in_a_rollout(tape: Tape, original: Callable[..., Any]) -> Callable[..., Any]:
    """All that is kept is which model the result comes from."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if compat.is_compiling() or tape.thread.busy or not tape.is_in_rollout or torch.is_grad_enabled():
            return original(*args, **kwargs)
        paused = tape.pause()
        try:
            result = original(*args, **kwargs)
            made = (args[0], *vars(args[0]).values()) if result is None else (result,)
            tape.recent_calls.lineage.note_unrecorded((*args, *kwargs.values()), made)
            return result
        finally:
            tape.resume(paused)

    return call
