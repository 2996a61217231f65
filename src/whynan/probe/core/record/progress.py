"""Where a step stands in the numbers that the user's own log shows: the update, its loss and the epoch."""

from __future__ import annotations

import contextlib
import math
import sys
import traceback
from typing import Any

from ..base.locations import is_users_file

# By a trainer's package: its epoch and its count of updates, from the trainer.
_TRAINERS = {
    "transformers": lambda trainer: (trainer.state.epoch, trainer.state.global_step),
    "lightning": lambda trainer: (trainer.current_epoch, trainer.global_step),
    "pytorch_lightning": lambda trainer: (trainer.current_epoch, trainer.global_step),
    "ultralytics": lambda trainer: (trainer.epoch + 1, None),
}


class Progress:
    def __init__(self) -> None:
        # Of the update that is under way: its number, its first step, and its passes with their summed loss.
        self._updates = self._first_step = self._passes = 0
        self._loss = 0.0
        self._last: tuple[int, float] | None = None

    def add(self, step: int, updates: int, loss: float | None) -> None:
        if updates != self._updates:
            self._last = (self._passes, self._loss) if self._passes else None
            self._updates, self._first_step, self._passes, self._loss = updates, step, 0, 0.0
        self._passes, self._loss = self._passes + 1, self._loss + (math.nan if loss is None else loss)

    def at(self, step: int, updates: int) -> dict[str, Any]:
        is_next = updates > self._updates  # its first loss was bad before any backward pass
        passes, loss = (self._passes, self._loss) if is_next else self._last or (None, math.nan)
        place = 1 if is_next else step - self._first_step + 1
        is_accumulated = bool(passes and passes > 1 and updates >= self._updates and 0 < place <= passes)
        accumulation = {"pass": place, "passes": passes, "last_loss": loss if math.isfinite(loss) else None}
        return {"accumulation": accumulation if is_accumulated else None, **_of_the_loop()}


def _of_the_loop() -> dict[str, Any]:
    """A trainer's counters, or else a variable `epoch` in the script."""
    epoch = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _TRAINERS and "Trainer" in type(frame.f_locals.get("self")).__name__:
            with contextlib.suppress(AttributeError, TypeError):
                epoch, updates = _TRAINERS[package](frame.f_locals["self"])
                return {"epoch": round(float(epoch), 2), "global_step": updates and int(updates)}
        if epoch is None and is_users_file(frame.f_code.co_filename) and type(frame.f_locals.get("epoch")) is int:
            epoch = frame.f_locals["epoch"]
    return {"epoch": epoch, "global_step": None}
