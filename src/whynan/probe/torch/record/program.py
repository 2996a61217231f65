"""Choose the recorded calls that a replay must run."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any, Callable

from torch import Tensor

from ...core.base.locations import Where
from ...core.data.sources import Delivery
from ...core.trace.graph import Input
from ...core.trace.origin import ALLOCATIONS
from ..base import internals, measure
from ..base.active_remedies import COMPILED
from ..base.op_traits import is_random
from .calls import Call, Held, with_ancestors
from .numpy_detours import Detours
from .provenance import Lineage
from .random_inputs import Made
from .recent_calls import RecentCalls

# More module calls than this behind one batch are a generation loop, too slow to repeat for each experiment.
_MOST_PREPARING_MODULES = 8
_PATTERNS = frozenset({"ones", "eye", "arange", "linspace", "full", "tril_indices", "triu_indices"})


@dataclass
class Program:
    """The calls that lead to `goal`, a template of the tensors to check."""

    calls: list[Call]
    goal: Any = ()
    # With seeds (None for each scalar), the goal is differentiated and the leaves' gradients are checked too.
    seeds: Any = None
    leaves: list[Tensor] = field(default_factory=list)
    # The goal is whatever the last call passes to its first backward pass.
    goal_is_inside: bool = False
    # Reads the tensors to check when no call returns them, as with a buffer.
    read_goal: Callable[[], list[Tensor]] | None = None
    # The calls write weights. What they overwrote is gone, so present values stand in for it.
    is_update: bool = False
    # By id.
    slots: dict[int, Input] = field(default_factory=dict)
    # Tells the losses of a script that has several apart.
    objective: Any = None
    losses: list[Tensor] = field(default_factory=list)
    # For a step whose gradients were finite and absurd: the norm above which a replay counts as bad too.
    gradient_ceiling: float | None = None
    # No leaf had a gradient before the pass, so what each holds now is this pass's work alone.
    gradients_were_fresh: bool = False
    # Which call outside the graph made a held tensor, and in which slot.
    made_by: dict[Held, tuple[Call, int]] = field(default_factory=dict)
    # The same for what was computed from a loader's batch, whether or not it is worth making again.
    from_batch: dict[Held, tuple[Call, int]] = field(default_factory=dict)
    # Tensors that take the place of recorded ones.
    substitutes: dict[Held, Tensor] = field(default_factory=dict)
    from_model: set[Held] = field(default_factory=set)
    # Those that a replay of their maker did not give again.
    untraced: set[Held] = field(default_factory=set)
    # For a bad input that came from outside PyTorch: the call whose bad result it may have been made of.
    may_come_from: dict[Held, Call] = field(default_factory=dict)
    # Where the script took a model's bad scalar as a Python number, which it may have handed to an op.
    number_taken: Call | None = None
    # For a bad input: a call of a model, or one on its output, that went into it and cannot be repeated.
    computed_at: dict[Held, Where] = field(default_factory=dict)
    lineage: Lineage = field(default_factory=Lineage)
    # What masks and tables are built of. After a sound step, their numbers may vary with the batch.
    patterns: set[Held] = field(default_factory=set)
    is_first_step: bool = False
    without_data: dict[Held, Made] = field(default_factory=dict)
    uniform_draws: set[Held] = field(default_factory=set)
    # In a pipeline: the stage and the microbatch, whether the fault began on this rank, and the other microbatches.
    stage: tuple[int, int] | None = None
    is_to_blame: bool | None = None
    alternatives: list[Program] = field(default_factory=list)
    # Finds more of the data code by running it. The first replay that needs it calls this, inside its sandbox.
    extend: Callable[[Program], None] | None = None

    def add_preparation(self, recent_calls: RecentCalls) -> Program:
        """Follow the inputs back through the data code, as far as the window remembers."""
        self.lineage, self.is_first_step = recent_calls.lineage, recent_calls.is_in_setup
        recorded = recent_calls.calls()
        self.follow(self.calls, recorded, recent_calls.gradients_read())
        self._follow_batch(recorded)
        calls = self.with_makers(self.calls)
        self.without_data = recent_calls.chance.among_inputs(calls, recorded)
        for call in calls:
            is_of_setup = call.order < recent_calls.chance.setup_ended_at and not call.in_graph
            if is_of_setup and all(held in self.without_data for held in call.held):
                self.patterns.update(call.held)
        return self

    def follow(self, users: list[Call], recorded: list[Call], gradients: Container[tuple[int, int]] = ()) -> Program:
        """Find among the `recorded` calls, which are in order, those that made the inputs of the `users`."""
        makers = _Makers(recorded)
        computed_since = _memories_from_models(recorded)
        detours = Detours(recorded, computed_since)
        self.number_taken = self.number_taken or (detours.number_taken(users[-1].order) if users else None)
        unvisited, seen, modules = list(users), {call.order for call in users}, 0
        while unvisited:
            user = unvisited.pop()
            for held in user.held:
                if held.tensor.requires_grad or held.received:
                    continue
                if computed_since.get(held.memory, user.order) < user.order and not measure.is_finite(held.tensor):
                    self.from_model.add(held)
                self._note_lineage(held)
                made = makers.of(held, user)
                if made is None and (held.identity, held.tensor.numel()) in gradients:
                    self.from_model.add(held)
                elif made is None or not (made[0].held or made[0].links or made[0].opaque):
                    made = self._follow_detour(held, made and made[0], user, detours) or made
                if made is None:
                    continue
                maker, slot, result = made
                if maker.name in ("rand", "rand_like", "uniform_"):
                    self.uniform_draws.add(held)
                if maker.name in _PATTERNS and self.is_first_step and not user.writes:
                    self.patterns.add(held)
                if maker.involves_a_model:
                    self.from_model.add(held)
                modules += maker.opaque and maker.order not in seen
                if _is_source(maker) or result.version != held.version:
                    continue
                if maker.opaque and modules > _MOST_PREPARING_MODULES:
                    continue
                if _is_needless(maker, held):
                    continue
                self.made_by[held] = (maker, slot)
                fresh = [call for call in with_ancestors([maker]) if call.order not in seen]
                seen.update(call.order for call in fresh)
                unvisited += fresh
        return self

    def _follow_batch(self, recorded: list[Call]) -> None:
        makers, unvisited, seen = _Makers(recorded), list(self.calls), set()
        for user in unvisited:
            for held in (held for held in user.held if held.source is not None and held.source.slot is None):
                made = makers.of(held, user)
                if made is not None and made[2].version == held.version and not made[0].links:
                    self.from_batch[held] = made[:2]
                    unvisited += [] if made[0].order in seen else [made[0]]
                    seen.add(made[0].order)

    def _note_lineage(self, held: Held) -> None:
        where = self.lineage.model_behind(held)
        if where is not None and measure.is_finite(held.tensor):
            self.from_model.add(held)
        elif where is not None:
            self.computed_at[held] = where

    def _follow_detour(
        self, held: Held, maker: Call | None, user: Call, detours: Detours
    ) -> tuple[Call, int, Held] | None:
        """For an input that no recorded tensor went into."""
        before = (maker or user).order
        twin = detours.twin_of(held, before)
        source = twin.call if twin else detours.source_of(held, maker, before)
        if source is not None:
            self.may_come_from[held] = source
            self.from_model.add(held)
        return (twin.call, twin.slot, held) if twin else None

    def with_makers(self, calls: Iterable[Call]) -> list[Call]:
        found: dict[int, Call] = {}
        unvisited = list(calls)
        while unvisited:
            call = unvisited.pop()
            if call.order not in found:
                found[call.order] = call
                unvisited += [self.made_by[held][0] for held in call.held if held in self.made_by]
                unvisited += filter(None, (link.call for link in call.links))
        return [found[order] for order in sorted(found)]

    def makers_done_after(self, calls: list[Call]) -> dict[int, list[int]]:
        """By a call's order: the orders of the makers whose results it is the last to read."""
        last = {self.made_by[held][0].order: call.order for call in calls for held in call.held if held in self.made_by}
        done: dict[int, list[int]] = {}
        for maker, reader in last.items():
            done.setdefault(reader, []).append(maker)
        return done

    def deliveries(self) -> list[Delivery]:
        """The loaders' batches that it reads, the latest first."""
        calls = (*self.calls, *(maker for maker, _ in self.from_batch.values()))
        found = {held.source.delivery for call in calls for held in call.held if held.source}
        return sorted(found, key=lambda delivery: -delivery.number)

    def compiled_calls(self) -> list[Call]:
        return [
            call
            for call in self.calls
            if call.name.startswith(COMPILED)
            or (call.modules and any(map(internals.is_compiled, call.modules.modules())))
        ]

    def descends_from_model(self, held: Held) -> bool:
        ancestors = self.with_makers([self.made_by[held][0]]) if held in self.made_by else []
        return any(other in self.from_model for other in (held, *(h for call in ancestors for h in call.held)))


class _Makers:
    def __init__(self, recorded: list[Call]) -> None:
        self._by_identity: dict[int, list[tuple[Call, int, Held]]] = {}
        for call in recorded:
            for slot, result in call.results.items():
                self._by_identity.setdefault(result.identity, []).append((call, slot, result))

    def of(self, held: Held, user: Call) -> tuple[Call, int, Held] | None:
        earlier = [made for made in self._by_identity.get(held.identity, ()) if made[0].order < user.order]
        return earlier[-1] if earlier and earlier[-1][2].is_read_as(held) else None


def _memories_from_models(recorded: list[Call]) -> dict[int, int]:
    """Each with the order of the call that first put a model's work there. Unlike a replay, this passes any call."""
    since: dict[int, int] = {}
    for call in recorded:
        if call.involves_a_model or any(held.memory in since for held in call.held):
            for result in call.results.values():
                since.setdefault(result.memory, call.order)
    return since


def _is_needless(maker: Call, made: Held) -> bool:
    """To make large tensors again takes time and memory, which only a bad value is worth."""
    return any(held.is_gone for held in maker.held) and not made.is_stale and measure.is_finite(made.tensor)


def _is_source(call: Call) -> bool:
    """Its result is taken as recorded: running it again would draw or allocate something else."""
    return not call.opaque and (not (call.held or call.links) or is_random(call.name) or call.name in ALLOCATIONS)
