"""The step's program, on another batch from the same loader."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from ....core.base.errors import NotRun
from ....core.replay.changes import OtherBatch
from ...record.program import Program


def program_on(batch: OtherBatch, program: Program) -> Program:
    """What the script computed from the batch is computed again. All else is taken as recorded."""
    other = replace(program, made_by={}, substitutes={}, extend=None)
    unvisited = list(program.calls)
    for call in unvisited:
        for held in (held for held in call.held if held.source and held.source.delivery is batch.delivery):
            assert held.source is not None
            if held.source.slot is not None:
                slot, count = held.source.slot
                if count != len(batch.arrays) or not isinstance(batch.arrays[slot], Tensor):
                    raise NotRun("other records give a batch of another structure")
                other.substitutes[held] = batch.arrays[slot].to(held.source.device, held.source.dtype)
            elif held in program.from_batch:
                other.made_by[held] = maker, _ = program.from_batch[held]
                unvisited += [] if maker in unvisited else [maker]
            elif held.is_gone or held.tensor.dim():
                raise NotRun("what the script made of the batch was not recorded")
    return other
