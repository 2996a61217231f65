"""When a run is stopped, and what whynan then exits with. Pure: the caller supplies the clock."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

FOUND_EXIT_STATUS = 86
# The default, --fail-fast and --no-stop.
WHEN_DEAD, AT_FINDING, NEVER = "when dead", "at a finding", "never"
DEAD_UPDATES = 100
DEAD_SECONDS = 120.0
# The tail of an old log is printed at once. A loss that is still bad this much later is being computed now.
_FAIL_FAST_LOG_SECONDS = 1.0
_MOST_MODELS = 64


@dataclass
class _Model:
    """Weights that are updated together."""

    first_seen: int
    last_seen: int = 0
    weights_finite: bool = True
    skipped_in_a_row: int = 0
    has_checkpoint: bool = False
    died_at: float | None = None
    updates_while_dead: int = 0

    def review(self, now: float) -> None:
        if self.weights_finite and self.skipped_in_a_row < DEAD_UPDATES:
            self.died_at, self.updates_while_dead = None, 0
        elif self.died_at is None:
            self.died_at = now


class StopPolicy:
    """Follows one process. The adapter names each model by a key of its own choice."""

    def __init__(self, mode: str) -> None:
        self.mode = mode
        self._models: dict[Hashable, _Model] = {}
        self._clock = self._newest_seen = 0

    def updated(self, key: Hashable, weights_finite: bool, now: float) -> None:
        model = self._stepped(key)
        model.weights_finite, model.skipped_in_a_row = weights_finite, 0
        model.review(now)

    def skipped(self, key: Hashable, now: float) -> None:
        model = self._stepped(key)
        model.skipped_in_a_row += 1
        model.review(now)

    def measured(self, key: Hashable, weights_finite: bool, now: float) -> None:
        """Between updates: the script may have loaded a checkpoint."""
        model = self._models.get(key) or self._stepped(key)
        model.weights_finite = weights_finite
        model.review(now)

    def checkpointed(self) -> None:
        """The weights in training were saved while finite, or were loaded from a file."""
        for model in self._current():
            model.has_checkpoint = True

    def knows(self, key: Hashable) -> bool:
        return key in self._models

    def is_current(self, key: Hashable) -> bool:
        return key not in self._models or self._models[key].last_seen >= self._newest_seen

    def _stepped(self, key: Hashable) -> _Model:
        self._clock += 1
        model = self._models.get(key)
        if model is None:
            if len(self._models) == _MOST_MODELS:
                del self._models[min(self._models, key=lambda each: self._models[each].last_seen)]
            model = self._models[key] = _Model(self._clock)
            self._newest_seen = self._clock
        model.last_seen = self._clock
        model.updates_while_dead += model.died_at is not None
        return model

    def _current(self) -> list[_Model]:
        """A GAN's two halves take turns. A sweep's earlier trial does not step again."""
        return [model for model in self._models.values() if model.last_seen >= self._newest_seen]

    @property
    def weights_finite(self) -> bool:
        return all(model.weights_finite for model in self._current())

    @property
    def is_dead(self) -> bool:
        return any(model.died_at is not None for model in self._current())

    def why_stop(self, now: float) -> str | None:
        """After an update, or one that was skipped."""
        current = self._current()
        if self.mode == NEVER or len(current) < len(self._models):
            return None
        for model in current:
            is_long = model.died_at is not None and now - model.died_at >= DEAD_SECONDS
            if is_long and model.updates_while_dead >= DEAD_UPDATES:
                if model.weights_finite:
                    return f"its last {model.skipped_in_a_row:,} updates were all skipped"
                return f"its weights had not been finite for {model.updates_while_dead:,} updates"
        return None

    def why_not_save(self, path_exists: bool) -> str | None:
        """The script is about to save weights that are not finite."""
        if self.mode == NEVER or not (path_exists or any(model.has_checkpoint for model in self._current())):
            return None
        return "it was about to save weights that are not finite, and could have overwritten a good checkpoint"


class LogStopPolicy:
    """For a command that is only read as a log, where updates cannot be counted."""

    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._died_at: float | None = None
        self._bad_steps = 0

    def is_due(self, bad_steps: int, now: float, may_yet_be_watched: bool = False) -> bool:
        """`bad_steps` is the length of the fatal streak that the log now ends in, or 0."""
        has_grown, self._bad_steps = bad_steps > self._bad_steps, bad_steps
        if not bad_steps or self._mode == NEVER:
            self._died_at = None
            return False
        if self._died_at is None:
            self._died_at = now
        is_hasty = self._mode == AT_FINDING and not may_yet_be_watched
        return has_grown and now - self._died_at >= (_FAIL_FAST_LOG_SECONDS if is_hasty else DEAD_SECONDS)


def exit_status(mode: str, own: int, has_finding: bool, was_stopped: bool, ended_dead: bool) -> int:
    """`has_finding` leaves out what was healed. `ended_dead`: a process's last weights were not finite."""
    return FOUND_EXIT_STATUS if was_stopped or ended_dead or (has_finding and mode != WHEN_DEAD) else own
