"""Why an experiment gave no result."""

from __future__ import annotations


class NotRun(Exception):
    """An experiment could not be made. The message says why."""


class SoundInPart(NotRun):
    """A part of the step came out finite, and the whole could not be run. That can tell a cause, but prove no fix."""

    def __init__(self, reason: str, loss: float | None) -> None:
        super().__init__(reason)
        self.loss = loss
