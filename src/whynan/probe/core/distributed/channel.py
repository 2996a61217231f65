"""How the ranks of a job talk about a bad step: through the job's own key-value store, never by a collective.

Every wait has a deadline, and a store that has gone is an answer like any other.
"""

from __future__ import annotations

import json
import os
import platform
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, Callable, Protocol

from ..base import process, signals
from ..base.formats import Finding
from ..diagnose.facts import Experiment
from ..diagnose.faulty_rank import FaultyRank, RankReport, rule
from ..replay.protocols import RecordedStep

_LOOK_EVERY_SECONDS = 0.25
_STALL_SECONDS = 1.0
# Once one rank is known to be faulty, the others are heard only to pick the same one each time.
_COURTESY_SECONDS = 3.0
_PATIENCE_SECONDS = 30.0
_SILENCE_SECONDS = 20.0
# A norm this much smaller than that of the reduced gradients cannot have caused it.
_INNOCENT_SHARE = 0.01


class Store(Protocol):
    def set(self, key: str, value: str) -> None: ...
    def get(self, key: str) -> bytes: ...
    def add(self, key: str, amount: int) -> int: ...
    def check(self, keys: list[str]) -> bool: ...
    def compare_set(self, key: str, expected: str, desired: str) -> bytes: ...


class Peers(Protocol):
    """What the channel needs of a framework."""

    rank: int
    size: int
    timeout_seconds: float
    # The collective that merges gradients.
    reduction: str
    # It is amid a step whose other ranks may have finished, as a pipeline's first stage is.
    is_finishing_step: bool

    def store(self) -> Store:
        """Never kept: a reference would hold the store's port after the script has closed it."""

    def may_be_waiting(self) -> bool:
        """Whether the training thread can be stuck on another rank right now."""

    def is_blocked(self) -> bool:
        """Whether it surely is. A rank that is writing a checkpoint is not."""

    def try_alone(self, recorded: RecordedStep) -> tuple[bool | None, bool]:
        """Whether the step fails without the other ranks, and whether it reads their values."""

    def lead(self, recorded: RecordedStep, lockstep: Any) -> None:
        """From now on its replays may call on the other ranks, as those of a sharded model must."""

    def serve(self, recorded: RecordedStep, lockstep: Any) -> Any:
        """Do as the lead rank asks, until it ends that. Returns its last word."""

    def first_to_fail(self, recorded: RecordedStep, lockstep: Any) -> list[int]:
        """Among the ranks that work on one batch with this one, by a replay of them all. Empty if there are none."""

    def test_reduction(self, recorded: RecordedStep, own_norm: float | None) -> list[Experiment]:
        """All ranks call this together."""


class RankTimeout(Exception):
    """The store, or the rank that was waited for, does not answer."""


class RankChannel:
    def __init__(
        self, peers: Peers, attempt: str, on_finding: Callable[[Finding], None], on_stop: Callable[[str], None]
    ) -> None:
        """Both are called on the listener's thread, if another rank concludes, or stops, while this one is stuck."""
        self.peers, self.rank, self.size = peers, peers.rank, peers.size
        self._prefix, self._consensus = f"whynan/{attempt}/", 0
        self._on_finding, self._on_stop = on_finding, on_stop
        self._held_store: Store | None = None
        self._has_heard = self._is_abandoned = False
        self._recent: deque[RankReport] = deque(maxlen=64)
        self._last_step_at = time.monotonic()
        self._lock = threading.Lock()
        self._present = self._has_reported = self._leading = False
        self._closed = threading.Event()
        # Joint experiments can hang in a collective. Past this time, the listener calls `on_overrun`.
        self.overrun: tuple[float, Callable[[], None]] | None = None
        self.job: str = self._call("compare_set", "job", "", os.urandom(8).hex()).decode()
        self.put(f"/process/{self.rank}", [platform.node(), os.getpid()])
        self._listener = threading.Thread(target=self._listen, name="whynan lookout", daemon=True)
        self._listener.start()

    def within_timeout(self, seconds: float, share: float) -> float:
        """Ranks that wait in a collective give up at the group's timeout, so all that we do must fit inside it."""
        return min(seconds, share * self.peers.timeout_seconds)

    def record(self, step: int, loss: float | None, gradient_norm: float | None) -> None:
        self._recent.append(RankReport(self.rank, step, loss, gradient_norm))
        self._last_step_at = time.monotonic()

    def account_of(self, step: int) -> RankReport:
        return next((each for each in list(self._recent) if each.step == step), RankReport(self.rank))

    def close(self) -> None:
        self._closed.set()
        if threading.current_thread() is not self._listener:
            self._listener.join(1)

    def is_asked_to_join(self, wait_seconds: float) -> bool:
        try:
            return any(self._has("summons") for _ in self._ticks(wait_seconds))
        except RankTimeout:
            return False

    def arrive(self, step: int) -> None:
        with self._lock:
            self._present = True
            self._leading = self._add("arrived") == 1
            if not self._has_reported:
                self._add("expected")
            if self._leading:
                self.put("summons", step)

    def send_report(self, rank_report: RankReport) -> None:
        self.put(f"testimony/{self.rank}", asdict(rank_report))
        if rank_report.is_faulty and rank_report.present:
            self.put("guilty", self.rank)
        if not self._has_reported:
            self._has_reported = True
            self._add("testified")

    def faulty_rank(self) -> FaultyRank:
        """The first rank to arrive hears the others, and rules for all."""
        if self._leading:
            self._hear_the_others()
            heard = (self.read(f"testimony/{rank}") for rank in range(self.size))
            self.put("ruling", asdict(rule([RankReport(**each) for each in heard if each], self.size)))
        faulty_rank = FaultyRank(**next(self.follow("ruling", self.within_timeout(4 * _PATIENCE_SECONDS, 0.3))))
        self._leading = faulty_rank.lead_rank == self.rank
        return faulty_rank

    def _hear_the_others(self) -> None:
        patience, courtesy = (self.within_timeout(s, 0.1) for s in (_PATIENCE_SECONDS, _COURTESY_SECONDS))
        for waited in self._ticks(2 * patience):
            reported = self._add("testified", 0)
            if reported == self.size:
                return
            if reported == self._add("expected", 0) and waited > (courtesy if self._has("guilty") else patience):
                return

    def pool(self, topic: str, contribution: Any) -> list[Any]:
        """Every rank's contribution, for the lead rank; nothing for the others."""
        self.put(f"{topic}/{self.rank}", contribution)
        self._add(topic)
        if not self._leading:
            return []
        any(self._add(topic, 0) == self.size for _ in self._ticks(self.within_timeout(_PATIENCE_SECONDS, 0.1)))
        return [self.read(f"{topic}/{rank}") for rank in range(self.size)]

    def vote(self, is_for: bool, seconds: float, topic: str = "", voters: int | None = None) -> bool:
        """Whichever rank first sees every vote in favour, one against, or the deadline, settles it for all."""
        votes, decision, voters = f"{topic}votes", f"{topic}decision", voters or self.size
        is_carried = is_for and self._add(votes) > 0
        for _ in self._ticks(seconds) if is_for else ():
            is_carried = self._add(votes, 0) == voters
            if is_carried or self._has(decision):
                break
        return bool(self._call("compare_set", decision, "", "yes" if is_carried else "no") == b"yes")

    def hand_over(self, lead_rank: int) -> None:
        self._leading = lead_rank == self.rank

    def listen(self, seconds: float) -> Iterator[dict[str, Any]]:
        """The lead rank's finding as it grows, up to the one with no activity."""
        for word in self.follow("finding", seconds):
            yield word
            if word["activity"] is None:
                return

    def end_rounds(self) -> None:
        """The finding stands, and the job goes on."""
        self._leading, self._has_heard = False, True

    def request_stop(self, reason: str, at_round: int) -> dict[str, Any]:
        """The first request holds for all."""
        request = json.dumps({"reason": reason, "round": at_round})
        return dict(json.loads(self._call("compare_set", "/stop", "", request)))

    def stop_request(self) -> dict[str, Any] | None:
        request: dict[str, Any] | None = self.read("/stop")
        return request

    def hold_store(self) -> None:
        """The script's `finally` may close the process group, and the ranks still have to leave together."""
        try:
            self._held_store = self._held_store or self.peers.store()
        except Exception:
            raise RankTimeout("can no longer be reached") from None

    def leave_together(self) -> None:
        """Until each rank has finished, or is stuck in a collective that only this one's exit can end."""
        self.put(f"/done/{self.rank}", True)
        awaited = list(range(self.size))
        for _ in self._ticks(self.peers.timeout_seconds):
            while awaited and self._is_done(awaited[-1]):
                awaited.pop()
            if not awaited:
                break
        if self.rank == 0:  # it may be serving the store, which the others are still reading
            time.sleep(4 * self._pause)

    def _is_done(self, rank: int) -> bool:
        """One that has never taken a step has no probe that could answer."""
        place = self.read(f"/process/{rank}")
        return place is None or self._has(f"/done/{rank}") or process.has_exited(*place)

    def begin_next_round(self) -> None:
        with self._lock:
            self._consensus += 1
            self._present = self._has_reported = self._leading = False

    def who_spiked(self, step: int, reduced_norm: float) -> str:
        """All ranks see the same spike of the reduced gradients. It came from "me", "another" or "nobody"."""
        own = self.account_of(step).gradient_norm
        try:
            if own is None or own > _INNOCENT_SHARE * reduced_norm:
                self.put(f"leap/{step}/owned", self.rank)
                return "me"
            self._add(f"leap/{step}")
            for _ in self._ticks(self.within_timeout(_COURTESY_SECONDS, 0.1)):
                if self._has(f"leap/{step}/owned"):
                    return "another"
                if self._add(f"leap/{step}", 0) == self.size:
                    return "nobody"
        except RankTimeout:
            pass
        return "me"

    def _listen(self) -> None:
        while not self._closed.wait(_LOOK_EVERY_SECONDS):
            if self.overrun is not None and time.monotonic() > self.overrun[0]:
                on_overrun, self.overrun = self.overrun[1], None
                on_overrun()
            try:
                if self._leading:
                    self._add("pulse")
                elif self._is_stuck():
                    self._report_for_stuck_rank()
                    self._let_others_leave()
                    self._closed.wait(10 * self._pause)
            except RankTimeout:
                return

    def _is_stuck(self) -> bool:
        is_stalled = time.monotonic() - self._last_step_at > self.within_timeout(_STALL_SECONDS, 0.03)
        return is_stalled and (self._has_heard or not self._present) and self.peers.may_be_waiting()

    def _let_others_leave(self) -> None:
        request = self.stop_request()
        if request is not None and self._held_store is None and self.peers.is_blocked():
            self.hold_store()
            self._on_stop(request["reason"])
            self._is_abandoned = True
        if self._is_abandoned and process.other_threads_are_idle():
            self.put(f"/done/{self.rank}", True)

    def _report_for_stuck_rank(self) -> None:
        with self._lock:
            step = None if self._present or self._has_heard else self.read("summons")
            if step is None or (self.peers.is_finishing_step and self.account_of(step).step is None):
                return
            if not self._has_reported:
                self._add("expected")
                self.send_report(self.account_of(step))
            word = self.read("finding")
            if word is not None and word["activity"] is None and word["remedy"] is None:
                self._has_heard = True
                self._on_finding(word["finding"])

    def follow(self, key: str, seconds: float) -> Iterator[Any]:
        """Each new value of a key, for as long as the leading rank shows a pulse."""
        last, pulse, pulse_at = None, None, 0.0
        for waited in self._ticks(seconds):
            value, now = self.read(key), self._add("pulse", 0)
            if value is not None and value != last:
                last = value
                yield value
            if now != pulse:
                pulse, pulse_at = now, waited
            elif waited - pulse_at > self.within_timeout(_SILENCE_SECONDS, 0.25):
                raise RankTimeout("stopped answering")
        raise RankTimeout("ran out of time")

    @property
    def _pause(self) -> float:
        return max(0.05, self.size / 2000)  # one process serves the store for all

    def _ticks(self, seconds: float) -> Iterator[float]:
        started = time.monotonic()
        yield 0.0
        while time.monotonic() - started < seconds and not signals.is_urgent():
            time.sleep(min(self._pause, max(self._pause / 100, (time.monotonic() - started) / 4)))
            yield time.monotonic() - started

    def put(self, key: str, value: Any) -> None:
        self._call("set", key, json.dumps(value))

    def put_first(self, key: str, value: Any) -> None:
        """Unless another rank has."""
        self._call("compare_set", key, "", json.dumps(value))

    def read(self, key: str) -> Any:
        return json.loads(self._call("get", key)) if self._has(key) else None

    def _has(self, key: str) -> bool:
        return bool(self._call("check", [key]))

    def _add(self, key: str, amount: int = 1) -> int:
        return int(self._call("add", key, amount))

    def _call(self, method: str, key: str | list[str], *arguments: Any) -> Any:
        """A key that begins with a slash is the whole job's, and any other the present hearing's."""
        name = key[0] if isinstance(key, list) else key
        name = self._prefix + (name if name.startswith("/") else f"{self._consensus}/{name}")
        try:
            store = self._held_store or self.peers.store()
            return getattr(store, method)([name] if isinstance(key, list) else name, *arguments)
        except Exception:  # each kind of store has its own errors
            raise RankTimeout("can no longer be reached") from None
