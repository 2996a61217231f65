"""Walk a jaxpr equation by equation. Under a shard_map, each value has one cell for each device, and all go in step."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Callable, List, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...core.base.errors import NotRun
from ...core.trace.graph import Input, Role
from ...oplist.base import arrays
from ...oplist.base.nodes import Cell, Node
from ...oplist.replay.walk import Replay
from ..base import devices, internals, kernels
from ..record.places import ActiveRemedies, Places

Cells = List[Cell]
_PASSES_ON = ("name", "pvary", "pbroadcast", "sharding_constraint", "device_put", "optimization_barrier", "copy",
              "stop_gradient", "reshard", "mesh_cast")  # fmt: skip
_REDUCTIONS = {"psum": np.add, "psum_invariant": np.add, "pmax": np.maximum, "pmin": np.minimum}


class Lane(NamedTuple):
    device: str
    replica: int | None = None
    # Its position along each axis of the mesh.
    position: tuple[tuple[str, int], ...] = ()


class Walker:
    def __init__(self, replay: Replay, places: Places, device: str) -> None:
        self._replay, self._places = replay, places
        self._lanes = [Lane(device)]
        self._axis_sizes: dict[str, int] = {}
        # What the update found not to be finite.
        self.tested: Cells = []

    def call(self, closed: Any, inputs: Sequence[Cells], outer: ActiveRemedies | None = None) -> list[Cells]:
        jaxpr, constants = internals.opened(closed)
        values = {**dict(zip(jaxpr.constvars, map(self._constant, constants))), **dict(zip(jaxpr.invars, inputs))}
        variables = [atom for eqn in jaxpr.eqns for atom in eqn.invars] + list(jaxpr.outvars)
        readers = Counter(atom for atom in variables if not isinstance(atom, internals.Literal))

        def read(atom: Any) -> Cells:
            if isinstance(atom, internals.Literal):
                return self._constant(np.asarray(atom.val, atom.aval.dtype))
            readers[atom] -= 1
            return values[atom] if readers[atom] else values.pop(atom)

        for eqn, standing in zip(jaxpr.eqns, self._places.of(jaxpr, outer)):
            results = self._run(eqn, [read(atom) for atom in eqn.invars], standing)
            values.update((variable, cells) for variable, cells in zip(eqn.outvars, results) if readers[variable])
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, value: Any) -> Cells:
        data = kernels.to_data(value if hasattr(value, "sharding") else np.asarray(value))
        return [self._replay.given(data, Input(Role.CONSTANT))] * len(self._lanes)

    def _run(self, eqn: Any, inputs: list[Cells], standing: ActiveRemedies) -> Sequence[Cells]:
        name, params = eqn.primitive.name, eqn.params
        if name in _PASSES_ON or not eqn.outvars:  # the latter prints, or calls back
            return inputs
        if standing.place.phase == "update" and internals.is_finiteness_test(eqn):
            self.tested += [cell for cell in inputs[0] if not arrays.is_finite(cell.data)]
        if name in internals.CALLS:
            return self.call(internals.body_of(eqn), inputs, standing)
        if name == "cond":
            return self.call(params["branches"][_agreed(inputs[0])], inputs[1:], standing)
        if name == "while":
            return self._while(eqn, inputs, standing)
        if name == "scan":
            return self._scan(eqn, inputs, standing)
        if name == "shard_map":
            return self._shard_map(eqn, inputs, standing)
        if name == "io_callback":
            raise NotRun("the step calls back into Python, with effects")
        if self._axis_sizes and (name in _REDUCTIONS or "axis_name" in params):
            return self._collective(eqn, inputs, standing)
        by_lane = []
        for at, lane in enumerate(self._lanes):
            forward = None if standing.forward is None else (id(standing.forward), at)
            place = replace(standing.place, replica=lane.replica, forward=forward)
            node = kernels.node_for((id(eqn), at), eqn.primitive, params, place, lane.device)
            node.kind = "softmax" if standing.in_softmax and name == "sub" else node.kind
            by_lane.append(self._replay.apply(node, [cells[at] for cells in inputs]))
        return [list(cells) for cells in zip(*by_lane)]

    def _on_host(
        self,
        key: Hashable,
        name: str,
        compute: Callable[..., Any],
        inputs: Cells,
        standing: ActiveRemedies,
        replica: int | None,
    ) -> Cell:
        """For what only moves or gathers values."""
        node = Node(
            key,
            name,
            name,
            lambda data, *_: [kernels.to_data(compute(*data))],
            replace(standing.place, replica=replica),
        )
        return self._replay.apply(node, inputs)[0]

    def _while(self, eqn: Any, inputs: list[Cells], standing: ActiveRemedies) -> list[Cells]:
        params, first = eqn.params, eqn.params["cond_nconsts"]
        constants, carry = inputs[first : first + params["body_nconsts"]], inputs[first + params["body_nconsts"] :]
        while _agreed(self.call(params["cond_jaxpr"], [*inputs[:first], *carry], standing)[0]):
            carry = self.call(params["body_jaxpr"], [*constants, *carry], standing)
        return carry

    def _scan(self, eqn: Any, inputs: list[Cells], standing: ActiveRemedies) -> list[Cells]:
        params, (first, count) = eqn.params, internals.scan_sizes(eqn)
        carry, turns, lanes = inputs[first : first + count], {}, self._lanes
        if not params["length"]:
            raise NotRun("the step scans over nothing")
        for turn in range(params["length"])[:: -1 if params["reverse"] else 1]:
            take = partial(_row, turn)
            rows = [
                [
                    self._on_host((id(eqn), "row", slot), "scan", take, [cell], standing, lane.replica)
                    for cell, lane in zip(cells, lanes)
                ]
                for slot, cells in enumerate(inputs[first + count :])
            ]
            results = self.call(internals.body_of(eqn), [*inputs[:first], *carry, *rows], standing)
            carry, turns[turn] = results[:count], results[count:]
        stacked = [
            [
                self._on_host(
                    (id(eqn), "stack", slot),
                    "scan",
                    _stack,
                    [turns[t][slot][at] for t in sorted(turns)],
                    standing,
                    lane.replica,
                )
                for at, lane in enumerate(lanes)
            ]
            for slot in range(len(eqn.outvars) - count)
        ]
        return [*carry, *stacked]

    def _shard_map(self, eqn: Any, inputs: list[Cells], standing: ActiveRemedies) -> list[Cells]:
        params, outer_lanes = eqn.params, self._lanes
        if self._axis_sizes:
            raise NotRun("one shard_map is inside another")
        mesh = params["mesh"]
        manual = params.get("newly_manual_axes") or params.get("manual_axes") or mesh.axis_names
        self._axis_sizes = sizes = {axis: size for axis, size in mesh.shape.items() if axis in manual}
        positions = list(itertools.product(*([(axis, at) for at in range(size)] for axis, size in sizes.items())))
        cards = list(mesh.devices.flat) if isinstance(mesh, jax.sharding.Mesh) else jax.local_devices()
        stride = max(1, mesh.size // len(positions))
        self._lanes = lanes = [
            Lane(devices.name_of(cards[at * stride % len(cards)]), at, each) for at, each in enumerate(positions)
        ]
        try:
            shards = [
                [
                    self._on_host(
                        (id(eqn), "shard", slot),
                        "shard_map",
                        partial(self._shard, spec, lane),
                        cells,
                        standing,
                        lane.replica,
                    )
                    if any(spec)
                    else cells[0]
                    for lane in lanes
                ]
                for slot, (cells, spec) in enumerate(zip(inputs, params["in_specs"]))
            ]
            results = self.call(internals.body_of(eqn), shards, standing)
            return [
                [
                    self._on_host(
                        (id(eqn), "join", slot),
                        "shard_map",
                        partial(self._join, spec, out.aval.shape),
                        cells,
                        standing,
                        None,
                    )
                    if any(spec)
                    else cells[0]
                ]
                for slot, (cells, spec, out) in enumerate(zip(results, params["out_specs"], eqn.outvars))
            ]
        finally:
            self._lanes, self._axis_sizes = outer_lanes, {}

    def _index(self, lane: Lane, axes: Any) -> tuple[int, int]:
        """A lane's place along some axes of the mesh, and how many places there are."""
        index, count = 0, 1
        for axis in (axis for axis in _listed(axes) if axis in self._axis_sizes):
            index, count = index * self._axis_sizes[axis] + dict(lane.position)[axis], count * self._axis_sizes[axis]
        return index, count

    def _window(self, spec: Any, lane: Lane, shape: Sequence[int]) -> tuple[slice, ...]:
        parts = (self._index(lane, axes) for axes in spec)
        return tuple(
            slice(index * length // count, (index + 1) * length // count)
            for (index, count), length in zip(parts, shape)
        )

    def _shard(self, spec: Any, lane: Lane, whole: Any) -> Any:
        return whole[self._window(spec, lane, whole.shape)]

    def _join(self, spec: Any, shape: Sequence[int], *shards: Any) -> Any:
        if not isinstance(shards[0], np.ndarray):  # random keys
            return jnp.concatenate(jax.device_put(shards, jax.local_devices()[0]))
        whole = np.empty(shape, shards[0].dtype)
        for lane, shard in zip(self._lanes, shards):
            whole[self._window(spec, lane, shape)] = shard
        return whole

    def _collective(self, eqn: Any, inputs: list[Cells], standing: ActiveRemedies) -> list[Cells]:
        name, params = eqn.primitive.name, eqn.params
        axes = _listed(params.get("axes", params.get("axis_name")))
        if name == "axis_index":
            return [[self._constant(np.int32(self._index(lane, axes)[0]))[0] for lane in self._lanes]]
        if params.get("axis_index_groups") or not (name in _REDUCTIONS or name.startswith("all_gather")):
            raise NotRun(f"the collective {name} cannot be replayed")

        def combine(*shares: Any) -> Any:
            if name in _REDUCTIONS:
                return reduce(_REDUCTIONS[name], shares)
            return (np.concatenate if params["tiled"] else np.stack)(shares, params["all_gather_dimension"])

        groups = [tuple(each for each in lane.position if each[0] not in axes) for lane in self._lanes]
        results = []
        for slot, cells in enumerate(inputs):
            shares = {group: [cell for cell, its in zip(cells, groups) if its == group] for group in groups}
            merged = {g: self._on_host((id(eqn), slot), name, combine, shares[g], standing, None) for g in shares}
            results.append([merged[group] for group in groups])
        return results


def _agreed(cells: Cells) -> int:
    choices = {int(cell.data) for cell in cells}
    if len(choices) > 1:
        raise NotRun("the devices take different branches")
    return choices.pop()


def _listed(axes: Any) -> tuple[Any, ...]:
    return tuple(axes) if isinstance(axes, (tuple, list)) else (axes,)


def _row(turn: int, whole: Any) -> Any:
    return whole[turn]


def _stack(*rows: Any) -> Any:
    return np.stack(rows) if isinstance(rows[0], np.ndarray) else jnp.stack(rows)
