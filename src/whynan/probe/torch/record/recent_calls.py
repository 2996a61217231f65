"""The latest calls outside the autograd graph, kept to trace a bad input back through the data code."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterator

from torch import Tensor

from ...core.base.locations import Where
from ...core.trace.origin import ALLOCATIONS
from ..base import internals, measure
from . import call_memory
from .calls import Call
from .provenance import Lineage
from .random_inputs import Chance

MOST_BYTES = 32 << 20
_LARGE_BYTES = 1 << 20
_MOST_CALLS = 4096
_MOST_WRITERS = 100_000


class RecentCalls:
    """When it is full, large tensors go before calls do. Without its maker, a model's output would pass for data."""

    def __init__(self) -> None:
        # By their order: all the entries, and those that hold a large memory.
        self._entries: OrderedDict[int, Call] = OrderedDict()
        self._heavy: OrderedDict[int, None] = OrderedDict()
        # For each memory that entries may share: how many hold it, and its size.
        self._shared: dict[int, tuple[int, int]] = {}
        self._bytes = self._large_bytes = 0
        self._step_began_at = self._expired_before = 0
        self.is_in_setup = True
        self._corrupted_in_setup: list[Call] = []
        # Until the first step: which call last wrote the memory at an address. It explains bad initial weights.
        self._setup_writers: dict[int, tuple[str, Where]] = {}
        self._received_in_setup: set[int] = set()
        # For the latest steps, the id and size of each gradient read. A weak reference would bar `swap_tensors`.
        self._gradients: deque[set[tuple[int, int]]] = deque([set()], maxlen=3)
        # Since the last backward pass.
        self.gradient_reads = 0
        self.lineage = Lineage()
        self.chance = Chance()

    def note_gradient(self, gradient: Tensor) -> None:
        self.gradient_reads += 1
        if len(self._gradients[-1]) < _MOST_CALLS:
            self._gradients[-1].add((id(gradient), gradient.numel()))

    def note_received(self, tensor: Tensor) -> None:
        """A pipeline's stage receives its gradients into memory that `empty` made, and no call shows the write."""
        if self.is_in_setup and len(self._received_in_setup) < _MOST_WRITERS:
            self._received_in_setup.add(_address(tensor))

    def gradients_read(self) -> set[tuple[int, int]]:
        return set().union(*self._gradients)

    def add(self, call: Call) -> None:
        if self.is_in_setup and len(self._setup_writers) < _MOST_WRITERS:
            for address in _addresses_written(call):
                self._setup_writers[address] = (call.name, call.where)
                self._received_in_setup.discard(address)
            self.chance.note_setup(call)
        if call.opaque or self.lineage.marks:
            self.lineage.note_call(call)
        call_memory.weigh(call)
        self._append(call)

    def _append(self, entry: Call) -> None:
        entries = self._entries
        # Python collects garbage when objects pile up. Freeing one entry for each new one keeps their count level.
        if entries and (oldest := next(iter(entries))) < self._expired_before:
            self._drop(oldest)
        entries[entry.order] = entry
        self._bytes += entry.size
        if entry.memories:
            self._hold(entry)
            if max(entry.memories.values()) > MOST_BYTES:
                self._lighten(entry.order, MOST_BYTES)
        while self._bytes > MOST_BYTES and self._large_bytes > MOST_BYTES // 2 and self._heavy:
            self._lighten(next(iter(self._heavy)), _LARGE_BYTES)
        while self._bytes > MOST_BYTES or len(entries) > _MOST_CALLS:
            self._drop(next(iter(entries)))

    def _drop(self, order: int) -> None:
        entry = self._entries.pop(order)
        self._bytes -= entry.size
        if entry.memories:
            self._release(entry)

    def _lighten(self, order: int, byte_limit: int) -> None:
        call = self._entries[order]
        self._bytes -= call.size
        self._release(call)
        call_memory.lighten(call, byte_limit)
        self._bytes += call.size
        self._hold(call)

    def _hold(self, entry: Call) -> None:
        for key, size in entry.memories.items():
            holders, counted = self._shared.get(key) or (0, size)
            self._shared[key] = holders + 1, counted
            if not holders:
                self._count(size, 1)
            if size > _LARGE_BYTES:
                self._heavy[entry.order] = None

    def _release(self, entry: Call) -> None:
        self._heavy.pop(entry.order, None)
        for key in entry.memories:
            holders, counted = self._shared.pop(key)
            if holders > 1:
                self._shared[key] = holders - 1, counted
            else:
                self._count(counted, -1)

    def _count(self, size: int, sign: int) -> None:
        self._bytes += sign * size
        self._large_bytes += sign * size * (size > _LARGE_BYTES)

    def end_step(self, order: int) -> None:
        """Keep this step's calls for one more, since loaders fetch a batch ahead."""
        if self.is_in_setup:
            self.is_in_setup, self._setup_writers, self.chance.setup_ended_at = False, {}, order
            self._corrupted_in_setup = list(filter(_made_nonfinite, self.calls()))
            for call in self._corrupted_in_setup:
                self._drop(call.order)
        while self._entries and (oldest := next(iter(self._entries))) < self._expired_before:
            self._drop(oldest)
        self._expired_before, self._step_began_at = self._step_began_at, order
        self._gradients.append(set())
        self.gradient_reads = 0

    def is_since_last_step(self, call: Call) -> bool:
        return call.order > self._step_began_at

    def calls(self) -> list[Call]:
        recent = [call for call in [*self._entries.values()] if call.order >= self._expired_before]
        return sorted([*self._corrupted_in_setup, *recent], key=lambda call: call.order)

    def last_write(self, tensor: Tensor) -> Call | None:
        address = _address(tensor)
        return next((call for call in reversed(self.calls()) if address in _addresses_written(call)), None)

    def writer_of(self, tensor: Tensor) -> tuple[str, Where] | None:
        call = self.last_write(tensor)
        if not self.is_in_setup:  # later on, a module may have written it since, unseen
            return (call.name, call.where) if call and call.writes else None
        if _address(tensor) in self._received_in_setup:
            return None
        return (call.name, call.where) if call else self._setup_writers.get(_address(tensor))


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr() if internals.storage_of(tensor) else 0
    except RuntimeError:  # it is about to become a fake tensor
        return 0


def _addresses_written(call: Call) -> Iterator[int]:
    """A call that only returns a view has written nothing."""
    read = () if call.writes else {_address(held.tensor) for held in call.held}
    addresses = (_address(held.tensor) for held in call.results.values())
    return (address for address in addresses if address and address not in read)


def _made_nonfinite(call: Call) -> bool:
    # A data set is prepared once, and may yield its bad sample a thousand steps later.
    outputs = [held.tensor for held in call.results.values()]
    return bool(call.held) and call.name not in ALLOCATIONS and not all(map(measure.is_finite, outputs))
