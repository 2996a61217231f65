"""The part of a tape that some results depend on, with its given tensors on the host, ready to be walked."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...core.base.locations import site_of
from ...core.trace.graph import Input, Role
from ...oplist.base import arrays
from ...oplist.base.nodes import Cell, Node, Place
from ...oplist.replay.walk import Replay
from ..base import allowed_ops, internals
from ..base.kernels import Derivative, Kernel
from ..record.tape import Entry, Ref, Tape

# Their results depend on no tensor's values, so an infinite one is a mask that the script wrote.
_FILLS = ("Fill", "FillLike", "Eye")
# From which operand on they take sizes, which are no part of the batch even if they are as long.
_SIZES_FROM = {"Reshape": 1, "Broadcast": 1, "AdaptivePooling": 1, "Resize": 1, "Split": 1, "Reduce": 1, "Fill": 0}
_ADD = Kernel("Elemwise", {"mode": "ADD"})


class Names:
    """Paths of modules and of their tensors."""

    def __init__(self, tape: Tape) -> None:
        self._paths: dict[int, str] = {}
        for root in list(tape.outermost_modules.values()):
            for path, part in (*root.named_modules(), *root.named_parameters(), *root.named_buffers()):
                self._paths[id(part)] = max(path, self._paths.get(id(part), ""), key=len)

    def of_module(self, module: Any) -> str | None:
        return None if module is None else self._paths.get(id(module)) or type(module).__name__

    def of_tensor(self, tensor: Any) -> str:
        return self._paths.get(id(tensor)) or f"of shape {list(internals.shape_of(tensor))}"


class _Source(NamedTuple):
    data: Any
    given: Input
    device: str


class _Call(NamedTuple):
    entry: Entry
    # None for `detach`.
    kernel: Kernel | None
    place: Place
    device: str


class Program:
    def __init__(self, tape: Tape, results: Iterable[Ref], phase: str, is_first: bool, has_gap: bool) -> None:
        """`is_first` says that training has not yet touched any weight or buffer."""
        self.sources: dict[Ref, _Source] = {}
        self.calls: list[_Call] = []
        self._names, self._is_first, self._has_no_batch = Names(tape), is_first, has_gap or phase == "update"
        self._passes_gradient: dict[Hashable, list[int]] = {}
        results = list(results)
        for entry in _entries_behind(results):
            where, module = entry.where, self._names.of_module(entry.module)
            place = Place(phase, site_of(where.user), site_of(where.inner), module)
            kernel = None if entry.op is None else Kernel.of(entry.op, entry.autocast)
            self.calls.append(_Call(entry, kernel, place, internals.device_name(entry.device)))
            sizes_from = _SIZES_FROM.get(kernel.type_name if kernel else "", len(entry.inputs))
            for at, ref in enumerate(entry.inputs):
                self._fetch(ref, place, is_size=at >= sizes_from)
        for ref in results:
            self._fetch(ref, Place())
        # A gradient that flowed through work that the tape lacks is missing from a replay.
        self.is_approximate = has_gap or any(ref.hides_gradient for ref in self.sources)

    def _fetch(self, ref: Ref, place: Place, is_size: bool = False) -> None:
        if ref.entry is not None or ref in self.sources:
            return
        data, role = internals.to_array(ref.tensor), Role.CONSTANT if is_size else ref.role
        if role is Role.BATCH and not self._has_no_batch:
            count = sum(source.given.role is role for source in self.sources.values())
            given = Input(role, f"input {count}", place.site or place.inner_site)
        elif role is Role.BATCH or ref.owner is None:
            given = Input(Role.UNTRACED if role is Role.BATCH else role)
        else:
            name = ref.owner if isinstance(ref.owner, str) else self._names.of_tensor(ref.owner)
            given = Input(role, name, bad_from_start=self._is_first)
        self.sources[ref] = _Source(data, given, internals.device_name(ref.tensor.device))

    def forward(self, replay: Replay, replaced: Mapping[Ref, Any]) -> Walk:
        walk = Walk(replay, self._passes_gradient)
        for ref, (data, given, device) in self.sources.items():
            walk.cells[_slot(ref)] = replay.given(replaced.get(ref, data), given, device)
        for call in self.calls:
            walk.run(call)
        return walk


class Walk:
    """The cells of one replay."""

    def __init__(self, replay: Replay, passes_gradient: dict[Hashable, list[int]]) -> None:
        self.cells: dict[Hashable, Cell] = {}
        self._replay, self._passes_gradient = replay, passes_gradient
        self._done: list[tuple[_Call, list[Cell], list[Hashable]]] = []

    def cell(self, ref: Ref) -> Cell:
        return self.cells[_slot(ref)]

    def run(self, call: _Call) -> None:
        entry, kernel, order = call.entry, call.kernel, call.entry.order
        inputs = [self.cell(ref) for ref in entry.inputs]
        if kernel is None:
            self.cells[order, 0] = inputs[0]
        elif kernel.type_name in _FILLS:
            operands = [cell.data.astype(cell.declared or cell.data.dtype) for cell in inputs]
            filled = kernel(operands, call.device, {})[0]
            self.cells[order, 0] = self._replay.given(filled, Input(Role.CONSTANT), call.device)
        else:
            outputs = self._replay.apply(_node(order, kernel, kernel.kind, call.place, call.device), inputs)
            indices = [index % entry.output_count for index in kernel.kept_outputs(len(inputs)) or range(len(outputs))]
            slots: list[Hashable] = [(order, index) for index in indices]
            self.cells.update(zip(slots, outputs))
            self._done.append((call, inputs, slots))

    def backward(self, seeds: Iterable[tuple[Ref, Any]], leaves: list[Ref]) -> dict[Ref, Cell]:
        """The gradients of those `leaves` that get one."""
        needed = {_slot(ref) for ref in leaves}
        for call, _, slots in self._done:
            if any(_slot(ref) in needed for ref in call.entry.inputs):
                needed.update(slot for slot in slots if arrays.is_float(self.cells[slot].data))
        gradients: dict[Hashable, Cell] = {}
        for at, (ref, data) in enumerate(seeds):
            cell = self.cell(ref)
            seed = np.resize(data, cell.data.shape).astype(cell.declared or cell.data.dtype)
            self._add(gradients, ref, self._replay.given(seed, Input(Role.CONSTANT)), ("seed", at), Place("backward"))
        for call, inputs, slots in reversed(self._done):
            seeded = [at for at, slot in enumerate(slots) if slot in gradients and slot in needed]
            wanted = [at for at, ref in enumerate(call.entry.inputs) if _slot(ref) in needed]
            if seeded:
                self._differentiate(
                    call, [*inputs, *(gradients[slots[at]] for at in seeded)], wanted, seeded, gradients
                )
        return {ref: gradients[_slot(ref)] for ref in leaves if _slot(ref) in gradients}

    def _differentiate(
        self, call: _Call, inputs: list[Cell], wanted: list[int], seeded: list[int], gradients: dict[Hashable, Cell]
    ) -> None:
        kernel, order = call.kernel, call.entry.order
        assert kernel is not None
        wanted = self._reached(Derivative(kernel, wanted, seeded), call, inputs)
        if not wanted:
            return
        place = replace(call.place, phase="backward", forward=order)
        node = _node((order, "backward"), Derivative(kernel, wanted, seeded), "backward", place, call.device)
        for at, gradient in zip(wanted, self._replay.apply(node, inputs)):
            self._add(gradients, call.entry.inputs[at], gradient, (order, at), place, call.device)

    def _reached(self, derivative: Derivative, call: _Call, inputs: list[Cell]) -> list[int]:
        """Zeros cannot stand for a gradient that an op never passes on: further back, 0 * inf would be NaN."""
        kernel = derivative.kernel
        if kernel.type_name == "MatrixInverse":  # on the CPU, trying a singular one would abort
            return derivative.wanted
        key = kernel.name, len(inputs), *derivative.wanted, None, *derivative.seeded
        if key not in self._passes_gradient:
            found = derivative.on_device([cell.data for cell in inputs], call.device, {})
            self._passes_gradient[key] = [at for at, each in zip(derivative.wanted, found) if each is not None]
        return self._passes_gradient[key]

    def _add(
        self, gradients: dict[Hashable, Cell], ref: Ref, part: Cell, key: Hashable, place: Place, device: str = "cpu"
    ) -> None:
        slot = _slot(ref)
        if slot in gradients:
            (part,) = self._replay.apply(_node(("sum", key), _ADD, "add", place, device), [gradients[slot], part])
        gradients[slot] = part


def _node(key: Hashable, runnable: Kernel | Derivative, kind: str, place: Place, device: str) -> Node:
    return Node(key, runnable.name, kind, runnable, place, device, settings=allowed_ops.pack(runnable))


def _slot(ref: Ref) -> Hashable:
    return ref if ref.entry is None else (ref.entry.order, ref.index)


def _entries_behind(results: list[Ref]) -> list[Entry]:
    found: dict[int, Entry] = {}
    unvisited = list(results)
    while unvisited:
        entry = unvisited.pop().entry
        if entry is not None and entry.order not in found:
            found[entry.order] = entry
            unvisited += entry.inputs
    return [found[order] for order in sorted(found)]
