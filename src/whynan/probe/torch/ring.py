"""The latest calls outside the autograd graph, kept to trace a bad input back through the data code."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from torch import Tensor

from ..core.origin import ALLOCATIONS
from ..core.sites import Where
from . import internals, measure
from .calls import Call, size_in_bytes
from .jots import Jot

MOST_BYTES = 32 << 20
_MOST_CALLS = 4096
_MOST_WRITERS = 100_000


class Ring:
    def __init__(self) -> None:
        self._calls: deque[Call | Jot] = deque()
        # By a call's order, the sizes of the tensors that it holds; and how many calls hold each. Both go by id.
        self._sizes: dict[int, dict[int, int]] = {}
        self._users: dict[int, int] = {}
        self._bytes = 0
        self._step_began_at = 0
        self.is_in_setup = True
        self._spoiled_in_setup: list[Call] = []
        # Until the first step: which call last wrote the memory at an address. It explains bad initial weights.
        self._setup_writers: dict[int, tuple[str, Where]] = {}
        self._expanded: dict[int, Call] = {}

    def add(self, call: Call) -> None:
        if self.is_in_setup and len(self._setup_writers) < _MOST_WRITERS:
            for address in _addresses_written(call):
                self._setup_writers[address] = (call.name, call.where)
        sizes = {}
        for held in (*call.held, *call.results.values()):
            sizes[id(held.tensor)] = size_in_bytes(held.tensor)
        for _, _, buffer in call.modules.buffers if call.modules is not None else ():
            sizes[id(buffer)] = size_in_bytes(buffer)
        if sum(sizes.values()) > MOST_BYTES:
            return
        users, added = self._users, 0
        for key, size in sizes.items():
            count = users.get(key, 0)
            users[key] = count + 1
            added += 0 if count else size
        self._sizes[call.order] = sizes
        self.append(call, added)

    def append(self, entry: Call | Jot, size: int) -> None:
        self._calls.append(entry)
        self._bytes += size
        while self._calls and (self._bytes > MOST_BYTES or len(self._calls) > _MOST_CALLS):
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        entry = self._calls.popleft()
        if isinstance(entry, Jot):
            self._bytes -= entry.size
            if self._expanded:
                self._expanded.pop(entry.order, None)
        else:
            for key, size in self._sizes.pop(entry.order).items():
                count = self._users.pop(key)
                if count > 1:
                    self._users[key] = count - 1
                else:
                    self._bytes -= size
        if not self._calls:
            self._bytes = 0  # a tensor resized between two calls would leave the count off

    def end_step(self, order: int) -> None:
        """Keep this step's calls for one more, since loaders fetch a batch ahead."""
        if self.is_in_setup:
            self.is_in_setup, self._setup_writers = False, {}
            self._spoiled_in_setup = list(filter(_made_nonfinite, self.calls()))
        while self._calls and self._calls[0].order < self._step_began_at:
            self._drop_oldest()
        self._step_began_at = order

    def calls(self) -> list[Call]:
        by_order = {call.order: call for call in self._spoiled_in_setup}
        with internals.no_function_modes():
            for entry in list(self._calls):
                if isinstance(entry, Call):
                    by_order[entry.order] = entry
                elif entry.order not in self._expanded and not entry.reads_more_than(MOST_BYTES):
                    self._expanded[entry.order] = entry.expand()
        by_order.update(self._expanded)
        return [by_order[order] for order in sorted(by_order)]

    def last_write(self, tensor: Tensor) -> Call | None:
        address = _address(tensor)
        return next((call for call in reversed(self.calls()) if address in _addresses_written(call)), None)

    def writer_of(self, tensor: Tensor) -> tuple[str, Where] | None:
        call = self.last_write(tensor)
        if not self.is_in_setup:  # later on, a module may have written it since, unseen
            return (call.name, call.where) if call and call.writes else None
        return (call.name, call.where) if call else self._setup_writers.get(_address(tensor))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if internals.storage_of(tensor) else 0


def _addresses_written(call: Call) -> Iterator[int]:
    """A call that only returns a view has written nothing."""
    read = () if call.writes else {_address(held.tensor) for held in call.held}
    addresses = (_address(held.tensor) for held in call.results.values())
    return (address for address in addresses if address and address not in read)


def _made_nonfinite(call: Call) -> bool:
    # A data set is prepared once, and may yield its bad sample a thousand steps later.
    outputs = [held.tensor for held in call.results.values()]
    return bool(call.held) and call.name not in ALLOCATIONS and not all(map(measure.is_finite, outputs))
