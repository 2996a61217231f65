"""Run a program again inside the sandbox, with an intervention or without."""

from __future__ import annotations

import contextlib
import gc
import math
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch import Tensor

from ...core.base.errors import NotRun
from ..base import global_state
from ..base.arguments import Placeholder, strangers_in
from ..base.ordinary_values import ordinary_where_lost
from ..record.calls import modules_of
from ..record.program import Program
from . import low_memory
from .execution import Run, active
from .intervention import Intervention, Result
from .sandbox import World, preserve_values


class OutOfMemory(NotRun):
    def __init__(self) -> None:
        super().__init__("out of memory")


class Replay:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.deadline = math.inf
        calls = program.with_makers(program.calls)
        self.world = World(
            known=modules_of(calls),
            passed=[
                value
                for call in calls
                for value in (call.func, *call.template[0], *call.template[1].values(), *strangers_in(call.template))
                if not isinstance(value, Placeholder)
            ],
            in_graph=modules_of(program.calls),
        )
        # Live tensors that the step itself has corrupted.
        self.rewound: list[Tensor] = []
        self._preparation_checked = self._ran_out = False
        # Whether a program with no backward pass runs without saving activations for one. None until tried.
        self._saves_nothing: bool | None = None

    @contextlib.contextmanager
    def of(self, program: Program) -> Iterator[None]:
        """For a while, a variant of the program whose data code is to run as it stands."""
        if program is self.program:
            yield
            return
        before = self.program, self._preparation_checked, self._saves_nothing
        self.program, self._preparation_checked = program, True
        self._saves_nothing = bool(self._saves_nothing) and program.seeds is None and not program.goal_is_inside
        try:
            yield
        finally:
            self.program, self._preparation_checked, self._saves_nothing = before

    def run(self, intervention: Intervention | None = None) -> Result:
        intervention = intervention or Intervention()
        self.world.split.check_replayable()
        if self._ran_out:
            self._ran_out = False
            gc.collect()  # the error's frames hold what that replay had made
        if not self.world.split.others.leads:
            self.saves_activations()
        if self._saves_nothing is None:
            self._try_saving_nothing()
        try:
            if intervention.prepares_batch and self.program.extend is not None:
                extend, self.program.extend, self._preparation_checked = self.program.extend, None, False
                with self.world.sandbox([]), contextlib.suppress(Exception):  # the batch is then taken as recorded
                    extend(self.program)
            if intervention.prepares_batch and not self._preparation_checked:
                self._preparation_checked = True
                with self._running(Intervention()) as run:
                    run.check_preparation()
            with self._running(intervention) as run:
                result = run.to_goal()
                intervention.end(result)
                return result
        except NotRun:
            raise
        except Exception as error:
            # The CPU's allocator has no error class of its own.
            if isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)) or "can't allocate memory" in str(error):
                self._ran_out = True
                raise OutOfMemory from None
            raise NotRun(f"the replay raised {type(error).__name__}: {error}".splitlines()[0][:200]) from None

    def run_live(self, intervention: Intervention, backward: Callable[[list[Tensor], Any], None]) -> Result:
        """Outside the sandbox, so that the script's engine takes part. Every rank must do so at once."""
        intervention.is_live = intervention.keeps_effects = True
        with contextlib.ExitStack() as undo:
            undo.callback(global_state.set_random_state, global_state.random_state_now())
            undo.callback(setattr, active, "run", None)
            active.run = run = Run(self.program, self.world, intervention, math.inf, undo)
            intervention.begin(run)
            return run.to_goal(backward)

    def saves_activations(self) -> None:
        """Spares the replay that would find out whether it needs to, which other ranks would not expect."""
        self._saves_nothing = False

    def _try_saving_nothing(self) -> None:
        """A script that looks at its loss before the backward pass still holds the live step's activations."""
        program = self.program
        self._saves_nothing = not (
            program.seeds is not None or program.is_update or program.goal_is_inside or program.compiled_calls()
        )
        if self._saves_nothing:
            try:
                self.run()
            except NotRun:
                self._saves_nothing = False

    @contextlib.contextmanager
    def _running(self, intervention: Intervention) -> Iterator[Run]:
        calls = self.program.with_makers(self.program.calls)
        leaves = [held.tensor for call in calls for held in call.held if held.tensor.requires_grad]
        with self.world.sandbox([*self.program.leaves, *leaves]) as undo:
            self.world.split.others.begin_replay()
            active.run = run = Run(self.program, self.world, intervention, self.deadline, undo)
            try:
                if self._saves_nothing:
                    undo.enter_context(low_memory.no_saved_activations())
                if not intervention.keeps_effects:  # a run that is healed goes on with them as they are
                    for tensor in self.rewound:
                        preserve_values(tensor, undo)
                        tensor.data.copy_(ordinary_where_lost(tensor))
                intervention.begin(run)
                yield run
            finally:
                active.run = None
                run.close()
