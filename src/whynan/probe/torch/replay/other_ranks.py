"""What a replay takes from other ranks: their shards of a weight, and under tensor parallelism their results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...core.base.errors import NotRun
from ...core.distributed.channel import RankTimeout
from ...core.distributed.lockstep import END, Lockstep
from ..base import compat, engines
from ..base.engines import Shard

REPLAY, GATHER, EXCHANGE, PAUSE = "replay", "gather", "exchange", "pause"


class OtherRanks:
    def __init__(self, shards: list[Shard], partners: list[int]) -> None:
        self._shards, self._ranks = shards, sorted({rank for shard in shards for rank in shard.ranks})
        # They share this rank's batch, and replay it along with this one.
        self.partners = partners if len(partners) > 1 else []
        self.lockstep: Lockstep | None = None
        self.leads = True
        # What the partners are to change in the next replays. None if they cannot do as this rank does.
        self.change: dict[str, Any] | None = {}
        # The partners' values were made up in the latest replay.
        self.were_imitated = False

    def check_reach(self) -> None:
        if self.lockstep is not None:
            self.lockstep.check_reach(self._ranks)
        elif len(self._ranks) > 1 or self.partners:
            raise NotRun("the model is sharded, and the other ranks have not stopped")

    def begin_replay(self) -> None:
        if self.partners and self.leads and self.lockstep is not None:
            self.were_imitated = self.change is None or not self.lockstep.reaches(self.partners)
            if not self.were_imitated:
                self.lockstep.propose(REPLAY, self.change, self.partners)

    def gather(self, at: int) -> Tensor:
        ranks = self._ranks if self.partners else self._shards[at].ranks  # each partner gathers in its own group
        if len(ranks) > 1:
            self._agree(GATHER, self._name_of(at), ranks)
        return self._shards[at].whole()

    def _name_of(self, at: int) -> list[Any]:
        return [at, len(self._shards), self._shards[at].places[0][1], str(self._shards[at].dtype)]

    def serve(self, command: dict[str, Any]) -> None:
        """Answer a command that this rank has no use for itself."""
        assert self.lockstep is not None
        at = command["what"][0] if command["kind"] == GATHER else len(self._shards)
        if self.lockstep.answer(at < len(self._shards) and self._name_of(at) == command["what"]):
            self._shards[at].whole()

    def exchange(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ranks = engines.ranks_of_collective(op, args, kwargs)
        if self.were_imitated or not set(ranks) <= set(self.partners):
            self.were_imitated = True
            return _imitate(op.overloadpacket.__name__, args, len(ranks))
        operands = [str((each.shape, each.dtype, each.device.type)) for each in compat.tree_leaves(args[0])]
        self._agree(EXCHANGE, [str(op), operands], self.partners)
        return engines.completed(op(*args, **kwargs))

    def _agree(self, kind: str, what: Any, ranks: list[int]) -> None:
        lockstep = self.lockstep
        assert lockstep is not None
        if self.leads:
            lockstep.propose(kind, what, ranks)
            return
        try:
            while (command := lockstep.peek())["kind"] == GATHER and command["what"] != what:
                self.serve(command)
            is_agreed = command["kind"] not in (REPLAY, END) and lockstep.answer(command["what"] == what)
        except RankTimeout:
            is_agreed = False
        if not is_agreed:
            raise NotRun("the lead rank's replay has ended")


def _imitate(name: str, args: tuple[Any, ...], size: int) -> Tensor:
    """As if each of the others held what this rank holds."""
    if name == "all_gather_into_tensor":
        return torch.cat([args[0]] * size)
    if name not in ("all_reduce", "reduce_scatter_tensor"):
        raise NotRun("the step communicates with other processes")
    own: Tensor = args[0] if name == "all_reduce" else args[0].chunk(size)[0]
    return own * (size if args[1] == "sum" else 1)
