"""What a process keeps of its recent past, to find where it went wrong and to go back there."""

from __future__ import annotations

from typing import Callable

from .detect.instability import InstabilityDetector, Rise
from .record.snapshots import Snapshot, Snapshots, TrainingState
from .record.timeline import Moment, Timeline
from .stop.rescue import Rescue


class Rewind:
    def __init__(self, rescue: Rescue, note: Callable[[str, str], None]) -> None:
        self.timeline, self.snapshots, self.detector = Timeline(), Snapshots(note), InstabilityDetector()
        # One that has yet to be examined, and one that stands as the finding.
        self.rise: Rise | None = None
        self.standing: Rise | None = None
        # Set by an adapter that can put a snapshot back while the script runs. It is called after that.
        self.after_rollback: Callable[[], None] | None = None
        self._rescue = rescue
        rescue.snapshots = lambda: {each.updates: each.state for each in self.snapshots.kept}

    def add(self, moment: Moment) -> None:
        self.timeline.moments.append(moment)
        self.rise = self.detector.add(moment.step, moment.updates, moment.loss, moment.objective)

    def snapshot(self, read: Callable[[], TrainingState], step: int, updates: int) -> None:
        taken = self.snapshots.take(read, step, updates)
        if taken is not None and not self._rescue.is_final:
            self._rescue.hold(taken.state, updates)

    def rescue_from(self, snapshot: Snapshot) -> None:
        """The weights since then are finite, and of no use."""
        self._rescue.hold(snapshot.state, snapshot.updates)
        self._rescue.is_final = self._rescue.write(is_last_chance=True)

    def roll_back(self, snapshot: Snapshot, next_step: int, updates: int) -> None:
        snapshot.state.put_back()
        self._rescue.hold(snapshot.state, snapshot.updates)
        self.snapshots.went_back_to(snapshot, next_step, updates)
        self.timeline.begin_again()
        self.detector.begin_again(is_normal=False)
        if self.after_rollback is not None:
            self.after_rollback()

    def forget(self) -> None:
        """The script has moved on to another model."""
        self.timeline.begin_again()
        self.snapshots.forget()
        self.detector.forget()
        self.standing = None
