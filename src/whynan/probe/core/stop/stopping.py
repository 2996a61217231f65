"""Carry out the stop policy: follow the weights, put the last finite ones back, and raise."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Hashable
from typing import Any, Callable

from ..base.formats import Ending
from ..base.patcher import Patcher
from ..base.settings import Settings
from ..base.stop_policy import AT_FINDING, NEVER, StopPolicy
from ..distributed.channel import RankChannel, RankTimeout
from .old_checkpoints import OldCheckpoints
from .rescue import Rescue

_FAIL_FAST = "it met its first finding"
_UPDATES_TO_TRUST_A_RECOVERY = 100


class Stopping:
    """A `key` names the weights that are updated together. Methods that may raise the stop say so."""

    def __init__(
        self, settings: Settings, patcher: Patcher, note: Callable[[str, str], None], publish: Callable[[], None]
    ) -> None:
        self.policy = StopPolicy(settings.stop)
        self.rescue = Rescue(settings.run_folder, note)
        self.old_checkpoints = OldCheckpoints(settings.run_folder)
        self.channel: RankChannel | None = None
        # Set by the adapter: has `rescue` keep the weights as they are now. Called only while they are finite.
        self.keep_now: Callable[[], None] = lambda: None
        # Why the run was stopped.
        self.reason: str | None = None
        self.is_dead = False
        self._patcher, self._note, self._publish = patcher, note, publish
        # A stop that waits for the training thread to end its step.
        self._due: str | None = None
        self._corrupted: set[Hashable] = set()
        self._is_ending = False
        self._training_thread = threading.get_ident()
        self._rounds = self._sound_updates = 0

    @property
    def weights_finite(self) -> bool:
        return not self.is_dead or self.policy.weights_finite

    @property
    def guards_saves(self) -> bool:
        """After a stop, a copy of the corrupted weights, such as their moving average, may still be saved."""
        return not self.weights_finite or self.reason is not None

    def updated(self, key: Hashable, weights_finite: bool) -> None:
        """May raise."""
        if self.rescue.is_final:
            self._sound_updates = self._sound_updates + 1 if weights_finite else 0
            self.rescue.is_final = self.policy.knows(key) and self._sound_updates < _UPDATES_TO_TRUST_A_RECOVERY
        self.policy.updated(key, weights_finite, time.monotonic())
        if self.is_dead or not weights_finite:
            (self._corrupted.discard if weights_finite else self._corrupted.add)(key)
            self._after_update()

    def skipped(self, key: Hashable) -> None:
        """May raise."""
        self.policy.skipped(key, time.monotonic())
        self._after_update()

    def measured(self, key: Hashable, weights_finite: bool) -> None:
        """Outside an update. The script may have put good weights back."""
        self.policy.measured(key, weights_finite, time.monotonic())
        (self._corrupted.discard if weights_finite else self._corrupted.add)(key)
        self._review()

    def checkpointed(self, target: Any = None) -> None:
        """Finite weights of the model in training were saved to this path or file, or loaded from it."""
        self.policy.checkpointed()
        self.old_checkpoints.note(target, is_good=True)

    def before_bad_save(self, target: Any) -> None:
        """The script is about to write weights that are not finite to this path or file. May raise."""
        old = self.old_checkpoints
        reason = self.policy.why_not_save(old.would_replace_one(target) or bool(old.kept))
        if reason is None:
            old.note(target, is_good=False)
            return
        old.put_back()
        if (folder := old.move_unfinished_folder(target)) is not None:
            self._note("unfinished", f"The unfinished checkpoint was moved out of the way, to {folder}.")
        if threading.get_ident() != self._training_thread and not self._is_ending:
            self._due = reason
            self._patcher.stop()
        self._stop(reason, even_at_exit=True)

    def found(self, is_before_backward: bool) -> None:
        """A finding stands. May raise."""
        if self.policy.mode == AT_FINDING:
            self._due = _FAIL_FAST
            # The other ranks wait for this one in their backward pass, and can stop only once that is over.
            if self.channel is None or not is_before_backward:
                self._stop(_FAIL_FAST)

    def heard_of_finding(self) -> None:
        if self.policy.mode == AT_FINDING:
            self._due = _FAIL_FAST

    def end_step(self) -> None:
        """May raise."""
        self._training_thread = threading.get_ident()
        if self._due is not None:
            self._stop(self._due)

    def stop_if_others_have(self) -> None:
        """A collective has failed, as it does when another rank leaves. May raise."""
        if self.reason is not None and self.channel is not None:
            self._patcher.stop()

    def _review(self) -> None:
        was_dead, self.is_dead = self.is_dead, self.policy.is_dead
        self.old_checkpoints.switch(self.guards_saves and self.policy.mode != NEVER)
        if self.is_dead and not was_dead:
            self._write_rescue(is_last_chance=False)
        if self.is_dead != was_dead:
            self._publish()

    def _write_rescue(self, is_last_chance: bool) -> None:
        if self.policy.weights_finite and (self.reason is None or not self.rescue.file):
            self.keep_now()
        if self.rescue.write(is_last_chance) and not self.policy.weights_finite:
            self.rescue.is_final, self._sound_updates = True, 0

    def finish_rescue(self) -> None:
        """That of a sharded model needs every rank's part, even of one that NaN has not reached."""
        if self.rescue.parts.is_begun:
            before = self.rescue.file
            if before is None:
                self._write_rescue(is_last_chance=True)
            self.rescue.complete()
            if self.rescue.file != before:
                self._publish()

    def _after_update(self) -> None:
        self._review()
        if not self.is_dead:
            return
        self._rounds += 1
        if not self._rounds & (self._rounds - 1):  # ever less often, since it asks a shared disk
            self.finish_rescue()
        reason = self.policy.why_stop(time.monotonic())
        if self.channel is not None and self.policy.mode != NEVER:
            # Each rank has its own clock. They all stop at the update after the first one's time is up.
            with contextlib.suppress(RankTimeout):
                request = self.channel.request_stop(reason, self._rounds + 1) if reason else self.channel.stop_request()
                reason = request["reason"] if request and self._rounds >= request["round"] else None
        if reason is not None:
            self._stop(reason)

    def _stop(self, reason: str, even_at_exit: bool = False) -> None:
        if self._is_ending and not even_at_exit:
            return
        if self._due != _FAIL_FAST:  # that one is raised again if the script catches it and trains on
            self._due = None
        if self.channel is not None:
            with contextlib.suppress(RankTimeout):
                self.channel.request_stop(reason, 0)
                self.channel.hold_store()
        self.prepare_to_stop(reason)
        self._patcher.stop()

    def prepare_to_stop(self, reason: str) -> None:
        """Also called on the listener's thread, for a rank that is stuck in a collective which another has left."""
        try:
            self._write_rescue(is_last_chance=True)
            if self.rescue.put_back():
                for key in list(self._corrupted):
                    self.measured(key, True)
        finally:
            self.reason = self.reason or reason
            self.old_checkpoints.switch(True)
            self._publish()

    def begin_ending(self) -> None:
        """The script is over, so a finding from now on has nothing left to stop."""
        self._is_ending = True
        self.old_checkpoints.put_back_the_rest()

    def wait_for_other_ranks(self) -> None:
        """A launcher ends every rank as soon as one exits, even one that is writing a checkpoint."""
        if self.reason is not None and self.channel is not None:
            channel, self.channel = self.channel, None
            with contextlib.suppress(RankTimeout):
                channel.leave_together()

    def to_json(self) -> Ending:
        return {
            "stopped": self.reason,
            "dead": self.is_dead,
            "weights_finite": self.weights_finite,
            "rescue": self.rescue.file,
            "kept_checkpoints": dict(self.old_checkpoints.kept),
        }
