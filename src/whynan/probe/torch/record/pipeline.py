"""One step of a `torch.distributed.pipelining` schedule: all the microbatches that pass through this rank's stages."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.data.sources import Delivery
from ..base import measure
from ..base.arguments import tensors_in
from .optimizers import Optimizers
from .program import Program
from .step import Step
from .tape import Tape


class _Pass(NamedTuple):
    stage: int
    microbatch: int
    program: Program
    # The stage's own buffers, which stay as they are until the next step.
    received: list[Tensor]
    seeds: list[Tensor]
    # For each of its results, a sum that is finite wherever a sample is.
    sums: list[Tensor]
    is_last: bool


class PipelineStep(Step):
    def __init__(self, tape: Tape, optimizers: Optimizers) -> None:
        super().__init__(tape, optimizers, (), ())
        self._tape, self._optimizers = tape, optimizers
        self._passes: list[_Pass] = []
        self.microbatches = 0
        # Whether this rank's gradients were bad before any reduction.
        self.has_bad_gradients = False

    def add_pass(self, stage: Any, results: Any, seeds: Any, inputs: Any) -> None:
        outputs = tensors_in(results)
        pairs = [
            (output, seed)
            for output, seed in zip(outputs, seeds or [None] * len(outputs))
            if output.requires_grad and (seed is not None or output.numel() == 1)
        ]
        step = Step(self._tape, self._optimizers, *(list(each) for each in zip(*pairs))) if pairs else None
        program = step.bare_program(self._tape) if step else None
        if step is None or program is None:
            return
        received = [] if stage.is_first else [each for each in tensors_in(inputs) if each.requires_grad]
        for held in (held for call in program.calls for held in call.held):
            held.untraced = held.untraced or any(held.tensor is each for each in received)
        program.losses = [loss.detach() for loss in step.losses] if stage.is_last else []
        with torch.no_grad():
            sums = [(output * 0).reshape(len(output) if output.dim() else 1, -1).sum(1) for output, _ in pairs]
        number = sum(each.stage == stage.stage_index for each in self._passes)
        given = [seed for _, seed in pairs if seed is not None]
        self._passes.append(_Pass(stage.stage_index, number, program, received, given, sums, stage.is_last))
        self.microbatches = max(self.microbatches, number + 1)

    def close(self) -> bool:
        """Whether there was any backward pass."""
        self.calls = [call for each in self._passes for call in each.program.calls]
        self.leaves = list({id(leaf): leaf for each in self._passes for leaf in each.program.leaves}.values())
        losses = [loss.reshape(()) for each in self._passes for loss in each.program.losses]
        self.losses = [torch.stack(losses).float().mean()] if losses else []
        return bool(self._passes)

    def bare_program(self, tape: Tape) -> None:
        """The other stages' updates cannot be repeated here."""

    def _made_bad_results(self) -> list[_Pass]:
        sound = (each for each in self._passes if all(map(measure.is_finite, each.received)))
        return [each for each in sound if not all(map(measure.is_finite, each.sums))]

    def program(self, tape: Tape) -> Program | None:
        """Of the first microbatch that went bad in this stage. In the backward pass, it takes replays to tell which."""
        forward = self._made_bad_results()
        sound = [
            each for each in self._passes if all(map(measure.is_finite, (*each.received, *each.seeds, *each.sums)))
        ]
        # A later stage has sent NaN back, and that explains the gradients.
        is_own = bool(forward) or (self.has_bad_gradients and len(sound) == len(self._passes))
        first, *others = (self._program_of(each, tape, bool(forward)) for each in forward[:1] or self._passes)
        return replace(first, is_to_blame=is_own, alternatives=others)

    def _program_of(self, each: _Pass, tape: Tape, has_bad_result: bool) -> Program:
        program = replace(each.program, stage=(each.stage, each.microbatch))
        if has_bad_result and not each.is_last:
            program.seeds = None
        program.add_preparation(tape.recent_calls)
        self._narrow_deliveries(program, each.microbatch)
        return program

    def _narrow_deliveries(self, program: Program, microbatch: int) -> None:
        """The schedule has cut the loader's batch, so its microbatch is a delivery of some of the records."""
        parts: dict[Delivery, Delivery] = {}
        for held, (maker, _) in list(program.from_batch.items()):
            whole = maker.held[0].source if maker.name == "tensor_split" and maker.held else None
            if (
                whole is None
                or whole.slot is None
                or len(whole.delivery.indices) != len(held.tensor) * self.microbatches
            ):
                continue
            indices = whole.delivery.indices[microbatch * len(held.tensor) :][: len(held.tensor)]
            part = parts.setdefault(whole.delivery, Delivery(whole.delivery.source, indices, None))
            held.source = whole._replace(delivery=part)
            del program.from_batch[held]

    def bad_samples(self, of_program: Program, samples: list[int], size: int) -> list[int]:
        """By their places in the whole batch, given those in one microbatch of that `size`."""
        assert of_program.stage is not None
        places = {of_program.stage[1] * size + sample for sample in samples}
        for each in self._made_bad_results():
            rows = (
                row for sums in each.sums if len(sums) == size for row, it in enumerate(sums.tolist()) if math.isnan(it)
            )
            places.update(each.microbatch * size + row for row in rows)
        return sorted(places)
