"""One backward pass: the calls behind it, and the tensors to check."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...core.base.locations import Where
from ..base import compat, distributed_internals, internals, measure
from .calls import Call, Link, site_key, size_in_bytes, with_ancestors
from .loss_scales import LossScales
from .optimizers import Optimizers
from .program import Program
from .tape import Tape

_MOST_LOSS_SITES = 4
_LAZY = nn.UninitializedParameter
_RESCALINGS = frozenset({"div", "div_", "__div__", "__truediv__", "__itruediv__", "__idiv__", "mul", "mul_", "__mul__",
                         "__imul__", "to"})  # fmt: skip


class Step:
    """Built before the pass runs, and used only until the probe has looked at its results."""

    def __init__(self, tape: Tape, optimizers: Optimizers, roots: Sequence[Tensor], seeds: Sequence[Any]) -> None:
        self._roots: Sequence[Any] = roots
        self._seeds = seeds
        self._enclosing = tape.thread.open_call
        self.losses: list[Tensor] = []
        self._makers: list[Call | None] = []
        for root in roots:
            if root.numel() == 1 and type(roots) is not compat.DirectRoots:
                self.losses.append(root)
            if self._enclosing is None and (link := tape.link_to(root)) is not None:
                self._makers.append(link.call)
        if self._enclosing is not None:
            self._enclosing.backward_passes += 1
        self.calls = with_ancestors(self._makers or [self._enclosing])
        self.leaves = self._find_leaves(optimizers, roots)
        self.is_sharded = False
        self._left_at: Where | None = None
        # What the loss was multiplied by, and whether `losses` still has that in it.
        self.scale: float | Tensor | None = None
        self.is_loss_scaled = False
        self.gradients_were_fresh = not [leaf for leaf in self.leaves if measure.gradient_of(leaf) is not None]

    @property
    def where(self) -> Where:
        """The script is still inside its call of the pass, so a sound step need not look."""
        return self._left_at or internals.LOCATOR.here()

    def check_later(self) -> None:
        """The script goes on, and adds to the gradients, before the probe looks at this pass."""
        self._left_at = self.where

    def bytes_held(self) -> int:
        held = (each.tensor for call in self.calls for each in call.held)
        return sum(size_in_bytes(tensor) for tensor in held if not isinstance(tensor, nn.Parameter))

    @property
    def is_inside_a_call(self) -> bool:
        return self._enclosing is not None

    def take_out_scale(self, scales: LossScales) -> None:
        """From here on, the step is that of the loss itself."""
        is_one_loss = len(self._roots) == len(self.losses) == len(self._makers) == 1
        scaling = scales.behind(self._makers[0], self.calls, self.leaves) if is_one_loss else None
        if scaling is not None:
            self.scale, self._roots, self._seeds, self._makers = (
                scaling.factor,
                [scaling.loss],
                [None],
                [scaling.loss.call],
            )
            self.calls, self.is_loss_scaled = with_ancestors(self._makers), scaling.value is None
            self.losses = self.losses if scaling.value is None else [scaling.value]

    def find_shards(self) -> None:
        """FSDP2 swaps its parameters during the pass. Afterwards the modules hold the shards, with the gradients."""
        self.leaves = list(_weights_in(self.calls).values())

    def _find_leaves(self, optimizers: Optimizers, roots: Sequence[Tensor]) -> list[Tensor]:
        weights = _weights_in(self.calls)
        others: dict[int, Tensor] = {}
        complete = bool(self.calls) and self._enclosing is None
        for call in self.calls:
            if call.opaque and call.modules is None:
                complete = False
            for held in call.held:
                if held.untraced:
                    complete = False
                elif held.tensor.requires_grad:
                    (weights if isinstance(held.tensor, nn.Parameter) else others)[id(held.tensor)] = held.tensor
        if (others or not complete or not weights) and optimizers:
            # A leaf that no optimizer holds is an input, and its gradient harms no weight.
            optimised = [w for w in optimizers.weights() if w.requires_grad and type(w) is not _LAZY]
            weights.update({id(w): w for w in optimised if not complete or not weights or id(w) in others})
        elif not complete:
            for leaf in _leaves_of_graph(roots):
                (weights if isinstance(leaf, nn.Parameter) else others)[id(leaf)] = leaf
        return list((weights or others).values())

    def add_loss_sites(self, sites: set[Any]) -> None:
        """Where the loss was made, and where the scalars were that it merely rescales."""
        makers, room = self._makers, _MOST_LOSS_SITES
        while room and len(makers) == 1 and (call := makers[0]) is not None:
            sites.add(site_key(call))
            if call.name not in _RESCALINGS:
                break
            makers, room = [link.call for link in call.links], room - 1

    @property
    def objective(self) -> Any:
        """Where its loss was made, before any rescaling."""
        call = self._makers[0] if self._makers else self._enclosing
        while call is not None and call.name in _RESCALINGS and len(call.links) == 1 and call.links[0].call:
            call = call.links[0].call
        return call and site_key(call)

    @property
    def is_in_train_mode(self) -> bool:
        return any(
            call.modules.is_training for call in self.calls if call.modules is not None and call.modules.has_parameters
        )

    def bare_program(self, tape: Tape) -> Program | None:
        """Without the data code. None for a pass inside a call, which would outlast it."""
        if self._enclosing is not None or not self.calls:
            return None
        goal, seeds = tape.capture((self._roots, self._seeds), Call(None, "backward", 0, Where(), True))
        return Program(self.calls, goal, seeds, self.leaves, objective=self.objective)

    def program(self, tape: Tape) -> Program | None:
        if self._enclosing is not None:
            # After its first backward pass, the call may have changed the weights.
            if self._enclosing.backward_passes > 1:
                return None
            program = Program(self.calls, leaves=self.leaves, goal_is_inside=True)
        else:
            call, sent = Call(None, "backward", 0, self.where, True), _from_next_stage(self._seeds)
            goal, seeds = tape.capture((self._roots, [sent.get(id(seed), seed) for seed in self._seeds]), call)
            for held in call.held:
                held.received = held.received or any(held.tensor is seed for seed in sent.values())
            program = Program(self.calls, goal, seeds, self.leaves)
        program.objective = self.objective
        program.losses = [loss.detach() for loss in self.losses]
        # Across processes, a gradient is the work of all the ranks.
        program.gradients_were_fresh = self.gradients_were_fresh and not (
            self._left_at or distributed_internals.is_in_job()
        )
        return program.add_preparation(tape.recent_calls)

    def has_infinite_half_sums(self) -> bool:
        if self.gradients_were_fresh:
            return False
        gradients = [leaf.grad for leaf in self.leaves if leaf.grad is not None]
        halves = [gradient for gradient in gradients if gradient.dtype is torch.float16]
        bad = [gradient for gradient in gradients if not measure.is_finite(gradient)] if halves else []
        return bool(bad) and all(each.dtype is torch.float16 and not measure.has_nan(each) for each in bad)

    def forget(self) -> None:
        for call in self.calls:
            if call is not self._enclosing:
                call.forget()


def _from_next_stage(seeds: Sequence[Any]) -> dict[int, Tensor]:
    """Megatron receives them into leaves that need a gradient. What is bad in them is the sender's to answer for."""
    leaves = [seed for seed in seeds if type(seed) is Tensor and seed.requires_grad and seed.is_leaf]
    return {id(seed): seed.detach() for seed in leaves} if distributed_internals.is_in_job() else {}


def _weights_in(calls: list[Call]) -> dict[int, Tensor]:
    return {
        id(weight): weight
        for call in calls
        if call.modules is not None
        for members in call.modules.parameters
        for weight in members.values()
        if weight is not None and weight.requires_grad and (type(weight) is nn.Parameter or _gets_gradient(weight))
    }


def _gets_gradient(weight: Tensor) -> bool:
    """Not one that the script has computed, nor that of a lazy layer which has not run."""
    return weight.is_leaf if type(weight) is Tensor else not nn.parameter.is_lazy(weight)


def program_for(tape: Tape, link: Link) -> Program:
    """The forward pass alone, up to one tensor."""
    return Program(with_ancestors([link.call]), goal=link).add_preparation(tape.recent_calls)


def _leaves_of_graph(roots: Sequence[Tensor]) -> list[Tensor]:
    unvisited: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(unvisited)
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                unvisited.append(node)
    return [node.variable for node in seen if hasattr(node, "variable")]
