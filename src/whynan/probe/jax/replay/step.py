"""One call of a training function, to walk op by op or to run again as a whole."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ...core.base.errors import NotRun
from ...core.base.locations import Site
from ...core.replay.muting import muted
from ...core.replay.results import Advice
from ...core.trace.graph import Input, Role
from ...oplist.base import arrays
from ...oplist.base.nodes import Cell, Ending, Node, Place
from ...oplist.diagnose import retrain
from ...oplist.replay.walk import Replay, Step
from ..base import internals, kernels
from ..record.call import Call
from ..record.places import Places
from .walker import Walker

_PASSES = ("algsimp", "constant_folding", "fusion")


class JaxStep(Step):
    def __init__(self, call: Call, is_first: bool, first_state: retrain.State, is_stuck: bool) -> None:
        """`is_stuck`: the step skips its own update, so the symptom is in the values that it tests."""
        self._is_stuck, self.is_approximate = is_stuck, call.recalls_earlier_state
        self._call, self._is_first, self._first_state = call, is_first, first_state
        self._closed, _ = call.arguments.trace(call.function)
        self._places = Places()
        # Running it whole would repeat its effects, or hide what it tests.
        if not is_stuck and not any(type(effect).__name__.endswith("IOEffect") for effect in self._closed.effects):
            self.uncompiled = Advice("Run the step uncompiled, which is much slower.", "with jax.disable_jit(): ...")
            self.optimisations = {
                name: Advice(f"Turn XLA's pass {name} off.", f"XLA_FLAGS=--xla_disable_hlo_passes={name}")
                for name in _PASSES
            }

    @cached_property
    def _arguments(self) -> list[Any]:
        return self._call.inputs()

    @cached_property
    def _inputs(self) -> list[Any]:
        pairs = zip(self._arguments, self._closed.in_avals)
        return [
            kernels.to_data(each.astype(aval.dtype) if isinstance(each, np.ndarray) else each) for each, aval in pairs
        ]

    def walk(self, replay: Replay) -> Ending:
        layout, device = self._call.layout, self._call.device
        cells = []
        for data, role, name in zip(self._inputs, layout.roles, layout.names):
            from_start = self._is_first and role is not Role.BATCH and not arrays.is_finite(data)
            site = self._call.where.site if role is Role.BATCH else None
            cells.append([replay.given(data, Input(role, name, site, bad_from_start=from_start), device)])
        walker = Walker(replay, self._places, device)
        results = [cell for (cell,) in walker.call(self._closed, cells)]
        if layout.loss is not None and results[layout.loss].data.ndim:
            mean = Node("mean loss", "mean", "mean", lambda data, *_: [np.asarray(data[0].mean())], Place())
            (results[layout.loss],) = replay.apply(mean, [results[layout.loss]])
        ending = self._ending(results)
        if self._is_stuck:
            ending.checked["gradients"] = walker.tested
        return ending

    def _ending(self, results: Sequence[Cell]) -> Ending:
        layout = self._call.layout
        parts = {"gradients": layout.gradients, "weights": layout.new_weights, "running statistics": layout.statistics}
        checked = {noun: [results[at] for at in places] for noun, places in parts.items()}
        losses = [] if layout.loss is None else [results[layout.loss]]
        return Ending(losses, checked, checked["gradients"] or checked["weights"])

    def update_site(self) -> Site | None:
        jaxpr = internals.opened(self._closed)[0]
        while len(jaxpr.eqns) == 1 and jaxpr.eqns[0].primitive.name in (*internals.CALLS, "shard_map"):
            jaxpr = internals.opened(internals.body_of(jaxpr.eqns[0]))[0]
        updating = (each.place for each in self._places.of(jaxpr, None)[::-1] if each.place.phase == "update")
        return next((place.site for place in updating if place.site), None)

    def run_compiled(self, without: str | None = None, peek: Sequence[Hashable] = ()) -> Ending:
        return self._run_whole(self._arguments, without, peek)[0]

    def _run_whole(
        self, inputs: Sequence[Any], without: str | None, peek: Sequence[Hashable]
    ) -> tuple[Ending, list[Any]]:
        call, (top, _) = self._call, internals.opened(self._closed)
        watched: dict[Hashable, Any] = {}
        function = lambda *values: call.arguments.passed_to(call.function, values)  # noqa: E731
        if peek and top.eqns[-1].primitive.name in internals.CALLS:
            body, outer = internals.body_of(top.eqns[-1]), top.eqns[-1]
            watched = {(id(eqn), 0): eqn.outvars[0] for eqn in internals.opened(body)[0].eqns if (id(eqn), 0) in peek}
            if list(outer.invars) == list(top.invars) and list(outer.outvars) == list(top.outvars):
                function = jax.jit(lambda *values: internals.evaluate(body, values, list(watched.values())))
            else:
                watched = {}
        if without is not None:
            function = jax.jit(function, compiler_options={"xla_disable_hlo_passes": without})
        try:
            with muted(), jax.debug_nans(False):
                results = [kernels.to_data(each) for each in jax.tree_util.tree_leaves(function(*inputs))]
                jax.effects_barrier()
        except Exception as error:  # XLA's errors have no common class across releases
            raise NotRun(f"JAX raised {type(error).__name__}: {error}".splitlines()[0][:200]) from None
        ending = self._ending([Cell(data) for data in results])
        ending.losses = [Cell(np.asarray(cell.data.mean())) for cell in ending.losses]
        ending.peeked = dict(zip(watched, map(arrays.is_finite, results[len(top.outvars) :])))
        return ending, results

    def train_afresh(self, divisor: float, updates: int) -> list[float]:
        layout = self._call.layout
        if not layout.new_weights or self._first_state.keys() != set(layout.successors.values()):
            raise NotRun("the first weights were not kept, or the update is not part of the function")

        def advance(state: retrain.State) -> tuple[Ending, retrain.State]:
            inputs = [state.get(at, each) for at, each in enumerate(self._arguments)]
            ending, results = self._run_whole(inputs, None, ())
            return ending, {source: results[at] for at, source in layout.successors.items()}

        return retrain.train(advance, self._first_state, set(layout.weights), divisor, updates, self.deadline)
