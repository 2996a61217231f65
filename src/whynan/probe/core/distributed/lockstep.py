"""The lead rank's commands to the ranks that a replay needs. No collective begins until all of them have agreed."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ..base.errors import NotRun
from ..diagnose.faulty_rank import listed
from .channel import RankChannel, RankTimeout

END = "end"
_VOTE_SECONDS = 20.0


class Lockstep:
    def __init__(self, channel: RankChannel, present: Collection[int], longest_wait: float) -> None:
        self.rank = channel.rank
        self._channel, self._present, self._longest_wait = channel, set(present), longest_wait
        self._at = 0
        self._next: dict[str, Any] | None = None
        # Once a rank has failed to answer, nothing more is asked of any.
        self._trouble: str | None = None

    def reaches(self, ranks: Collection[int]) -> bool:
        return self._trouble is None and self._present.issuperset(ranks)

    def check_reach(self, ranks: Collection[int]) -> None:
        if not self.reaches(ranks):
            absent = listed(sorted(set(ranks) - self._present))
            raise NotRun(self._trouble or f"the model is sharded, and {absent} did not stop at this step")

    def propose(self, kind: str, what: Any, ranks: list[int]) -> None:
        """For the lead rank. It returns only if each of `ranks` will do the same."""
        self.check_reach(ranks)
        try:
            self._post({"kind": kind, "what": what, "ranks": ranks})
            is_agreed = self.answer(True)
            if not is_agreed and not self._channel.read(f"joint/{self._at - 1}/refused"):
                raise RankTimeout("did not answer")
        except RankTimeout:
            self._trouble = "another rank stopped answering"
            raise NotRun(self._trouble) from None
        if not is_agreed:
            raise NotRun("another rank's replay took another course")

    def end(self, what: Any = None) -> None:
        """For the lead rank. The others stop waiting for commands."""
        self._post({"kind": END, "what": what, "ranks": []})
        self.skip()

    def close(self) -> None:
        self._trouble = "the other ranks have gone on"

    def _post(self, command: dict[str, Any]) -> None:
        self._next = command
        self._channel.put(f"joint/{self._at}", command)

    def peek(self) -> dict[str, Any]:
        """The next command for this rank. It stays the next until it is answered or skipped."""
        while self._next is None:
            self._next = next(self._channel.follow(f"joint/{self._at}", self._longest_wait))
            if self._next["kind"] != END and self.rank not in self._next["ranks"]:
                self.skip()
        return self._next

    def skip(self) -> None:
        self._at, self._next = self._at + 1, None

    def answer(self, is_ready: bool) -> bool:
        """Whether all are."""
        topic, voters = f"joint/{self._at}/", len(self.peek()["ranks"])
        self.skip()
        if not is_ready:
            self._channel.put(topic + "refused", True)
        return self._channel.vote(is_ready, self._channel.within_timeout(_VOTE_SECONDS, 0.1), topic, voters)

    def report(self, value: Any) -> None:
        """What this rank found in the job's first joint replay."""
        self._channel.put(f"joint/found/{self.rank}", {"value": value})

    def report_of(self, rank: int) -> Any:
        return next(self._channel.follow(f"joint/found/{rank}", self._channel.within_timeout(_VOTE_SECONDS, 0.1)))[
            "value"
        ]
