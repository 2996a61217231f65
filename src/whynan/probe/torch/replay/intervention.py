"""What an experiment may change in a replay, and what the replay hands back."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Callable, Protocol

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...core.base.locations import Where
from ...core.trace.graph import Input
from ..record.calls import Call, Held
from ..record.program import Program
from .intercept import OpHook
from .sandbox import World


class Running(Protocol):
    """The replay in progress, as an experiment sees it."""

    program: Program
    world: World
    undo: ExitStack
    call: Call | None

    def locate(self) -> tuple[Where, list[str]]: ...


class Intervention:
    """What an experiment changes. This one changes nothing."""

    # Whether the data code is run again too, or the batch is taken as recorded.
    prepares_batch = False
    function_mode: TorchFunctionMode | None = None
    # The mode in which an optimizer runs, when a change is tried with updates.
    in_updates: TorchFunctionMode | None = None
    op_hooks: Sequence[OpHook] = ()
    seed_factor = 1.0
    uncompiled = False
    # Fresh random numbers in place of the recorded ones.
    seed: int | None = None
    differentiates_bad_loss = False
    forward_only = False
    keeps_effects = False
    keeps_gradients = True
    # It runs on the script's modules and engine as they are.
    is_live = False
    # Cuts each input down to a few samples.
    narrow: Callable[[Tensor], Tensor] | None = None

    def begin(self, run: Running) -> None:
        self.run = run

    def installed(self, call: Call) -> None:
        """Its modules have been given the state in which they were called."""

    def given(self, tensor: Tensor, held: Held, given: Input) -> Tensor:
        """A recorded tensor is about to be used."""
        return tensor

    def enters_graph(self, tensor: Tensor, given: Input) -> Tensor:
        """An input is about to be used by a call that records gradients."""
        return tensor

    def enters_data_code(self, tensor: Tensor, given: Input) -> Tensor:
        return tensor

    def buffer(self, module: nn.Module, name: str, tensor: Tensor) -> Tensor:
        return tensor

    def gathered(self, tensor: Tensor, module: nn.Module, name: str) -> Tensor:
        """A sharded weight has been made whole, for one use."""
        return tensor

    def stand_in(self, leaf: Tensor) -> Tensor:
        """The tensor that collects the leaf's gradient."""
        return leaf

    def end(self, result: Result) -> None:
        """Called while the sandbox still stands."""


@dataclass
class Result:
    loss: float | None = None
    # The first bad tensor among those checked, and what it is.
    symptom: Tensor | None = None
    what: str = ""
    gradients: Sequence[Tensor | None] = ()
    goal: Sequence[Tensor] = ()
    raised: bool = False
    # If the intervention `keeps_effects`: each call's results by its order, and the buffers by module and name.
    outputs: dict[int, dict[Any, Tensor]] = field(default_factory=dict)
    buffers: dict[tuple[int, str], Tensor] = field(default_factory=dict)

    @property
    def finite(self) -> bool:
        return not self.what
