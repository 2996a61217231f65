"""Record the outermost calls of a step, so that an unchanged script can be replayed.

A module call is one opaque entry, with no interception inside it. The calls between modules are seen one by one,
through a function mode. Entries hang on the autograd nodes that they made, and die with them.
"""

from __future__ import annotations

import itertools
import math
import sys
import threading
import weakref
from collections import deque
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...core.base.locations import Where
from ..base import active_remedies, compat, global_state, internals
from ..base.arguments import ATOMS, Placeholder, capture, tensors_in
from ..base.op_traits import VIEW_ATTRIBUTES, Traits, traits_of
from .batch_marks import MOVES, BatchMarks
from .calls import BASE_OF_WRITTEN, NUMBER_TAKEN, WRITTEN, Call, Escaped, Held, Link, ModuleState
from .recent_calls import RecentCalls

_TAG = "whynan"
# Inputs are copied up to these sizes. A larger one is held as it is, and checked for changes before a replay.
_OPAQUE_COPY_BYTES = 32 << 20
_PLAIN_COPY_BYTES = 1 << 20
# Between two calls there is room for all that a window holds: the calls of a fetch that is recorded afterwards.
ORDERS_APART = 1 << 13
# How many further calls a result that nothing refers to is kept for.
_LINGER = 64 * ORDERS_APART
_MOST_RECEIVED = 4096
# More are a rollout or a generation, which no replay repeats.
_INFERENCES_IN_FULL = 8
# At least this many frames lie between the opening of a call and the script.
_OWN_FRAMES = 4


class _ThreadState(threading.local):
    # Inside an opaque call, a backward pass, an update or a replay, where nothing is recorded.
    busy = False
    taping = False
    open_call: Call | None = None


class Tape(TorchFunctionMode):
    def __init__(self, on_failure: Callable[[BaseException], None]) -> None:
        super().__init__()
        self.on = False
        self.thread = _ThreadState()
        self.recent_calls = RecentCalls()
        self.batch_marks = BatchMarks()
        # The watch listens for a scalar of the graph being looked at, and for a module run without gradients.
        self.on_inspection: Callable[[Tensor], None] | None = None
        self.on_inference: Callable[[Call, Any], None] | None = None
        self.on_bad_number: Callable[[], None] | None = None
        # Healing overwrites the results that the script still holds.
        self.keeps_outputs = False
        self.before_first_module: Callable[[], None] | None = None
        self.before_first_rollout: Callable[[], None] | None = None
        self.failed_call: Call | None = None
        self.last_scalar: tuple[Link, Tensor] | None = None
        self._on_failure = on_failure
        self.next_order = itertools.count(ORDERS_APART, ORDERS_APART).__next__
        self._lock = threading.RLock()
        self._busy_threads = 0
        self._opaque_calls: deque[weakref.ref[Call]] = deque(maxlen=1024)
        self._lingering: deque[Call] = deque(maxlen=2)
        self._last_graph_order = 0
        self._traits: dict[str, Traits] = {}
        # Calls of a model without gradients, since the last step.
        self._inferences = 0
        self._received: dict[Any, None] = {}

    @property
    def is_in_rollout(self) -> bool:
        return self.on and self._inferences > _INFERENCES_IN_FULL

    def note_received(self, tensor: Tensor) -> None:
        if self.on and not self.thread.busy and not compat.is_compiling():
            self._guarded(self._remember_received, tensor)

    def was_received(self, tensor: Tensor) -> bool:
        return bool(self._received) and internals.storage_of(tensor) in self._received

    def _remember_received(self, tensor: Tensor) -> None:
        self.recent_calls.note_received(tensor)
        memory = internals.storage_of(tensor)
        if memory is not None and not tensor.requires_grad:
            self._received.pop(memory, None)
            self._received[memory] = None
            if len(self._received) > _MOST_RECEIVED:
                del self._received[next(iter(self._received))]

    def start_on_this_thread(self) -> None:
        self.thread.taping = True
        internals.insert_mode(self)

    def stop(self) -> None:
        self.on = False
        internals.remove_mode(self)
        self.clear()

    def clear(self) -> None:
        self._lock = threading.RLock()  # a fork may have copied it held
        self.recent_calls = RecentCalls()
        self._release()

    def end_step(self, order: int | None = None) -> None:
        """Given the `order` at which it ended, the step is an earlier one."""
        with self._lock:
            self.recent_calls.end_step(order or self.next_order())
            self._inferences = 0
            if order is None:
                self._release()

    def weaken_models(self) -> None:
        """A model that keeps its own output keeps its call, through a node that the garbage collector cannot enter."""
        with self._lock:
            for reference in self._opaque_calls:
                if (call := reference()) is not None:
                    call.weaken_model()

    def _release(self) -> None:
        self._lingering.clear()
        self.failed_call = self.last_scalar = None
        self._last_graph_order = 0

    @compat.hidden_from_compiler
    def pause(self) -> tuple[bool, int | None]:
        was_busy, self.thread.busy = self.thread.busy, True
        self._busy_threads += 1
        return was_busy, internals.remove_mode(self)

    @compat.hidden_from_compiler
    def resume(self, paused: tuple[bool, int | None]) -> None:
        self.thread.busy, place = paused
        self._busy_threads -= 1
        if place is not None and self.on:
            internals.insert_mode(self, place)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if compat.is_compiling() or not self.on or self.thread.busy:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "function")
        is_recorded, inspects, writes, draws = self._traits.get(name) or self._traits.setdefault(name, traits_of(name))
        writes = writes or ("inplace" in kwargs and bool(kwargs["inplace"]))
        if not is_recorded:
            result = func(*args, **kwargs)
            if draws and type(result) is Tensor:
                self._after_index_draw(result)
            return result
        if inspects and args and self.on_inspection is not None:
            self._guarded(self.on_inspection, args[0])
        call = self._guarded(self._open_plain, func, name, args, kwargs, writes, draws) if writes or draws else None
        try:
            result = (
                active_remedies.call(func, name, args, kwargs) if active_remedies.in_force else func(*args, **kwargs)
            )
        except internals.SolverError as error:
            self._guarded(self._record_failure, func, name, args, kwargs, type(error))
            raise
        if call is not None:
            self._guarded(self._close, call, args, result)
        elif not writes and type(result) not in ATOMS:
            self._after_plain(func, name, args, kwargs, result)
        elif inspects and type(result) is float and not math.isfinite(result):
            self._guarded(self._record_bad_number, args[0])
        elif inspects and type(result) is str and "nan" in result and self.on_bad_number is not None:
            self._guarded(self.on_bad_number)
        return result

    @compat.hidden_from_compiler
    def _after_index_draw(self, drawn: Tensor) -> None:
        if internals.values_are_real():
            self.recent_calls.chance.note_indices(drawn, self.next_order(), internals.LOCATOR.locate(sys._getframe(2)))

    @compat.hidden_from_compiler
    def _after_plain(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if name == "__get__":
            name = getattr(getattr(func, "__self__", None), "__name__", name)
            if not _is_view_attribute(name, args[0], result):
                if name == "grad" and type(result) is Tensor:
                    self.recent_calls.note_gradient(result)
                return
        if _may_hold_tensors(result):
            self._guarded(self._record_finished, func, name, args, kwargs, result)

    def call_opaque(self, func: Any, name: str, args: Any, kwargs: Any, module: nn.Module | None = None) -> Any:
        if not self.thread.taping and not self._guarded(self._adopts_thread, module):
            return func(*args, **kwargs)
        paused = self.pause()
        call = self.thread.open_call = self._guarded(self._open_opaque, func, name, args, kwargs, module)
        try:
            result = (
                active_remedies.call(func, name, args, kwargs, module)
                if active_remedies.in_force
                else func(*args, **kwargs)
            )
        except Exception as error:
            if call is not None:
                call.failure, self.failed_call = type(error), call
            raise
        else:
            if call is not None:
                self._guarded(self._close, call, args, result)
            return result
        finally:
            self.thread.open_call = None
            self.resume(paused)

    @compat.hidden_from_compiler
    def _guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        if not self.on:
            return None
        try:
            with self._lock, internals.no_function_modes():
                return action(*args)
        except Exception as error:
            self._on_failure(error)
            return None

    def _adopts_thread(self, module: nn.Module | None) -> bool:
        """Training may run off the main thread. Threads that a module or a backward pass started are not that."""
        trains = module is not None and torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
        if trains and not self._busy_threads:
            self.start_on_this_thread()
        return self.thread.taping

    def _open(self, func: Any, name: str, args: Any, kwargs: Any, opaque: bool = False) -> Call:
        where = internals.LOCATOR.locate(sys._getframe(_OWN_FRAMES))
        call = Call(func, name, self.next_order(), where, torch.is_grad_enabled())
        call.opaque, parts = opaque, []
        for part in args:
            kind = type(part)
            if kind is Tensor:
                part = self._stand_in(call, part)
            elif kind not in ATOMS and not issubclass(kind, nn.Module):
                part = self.capture(part, call)
            parts.append(part)
        options = kwargs.copy()
        for key, part in kwargs.items():
            if type(part) not in ATOMS:
                options[key] = self.capture(part, call)
        call.template = tuple(parts), options
        if call.opaque or not (call.held or call.links):
            call.default_device = internals.default_device()
        return call

    def _open_plain(self, func: Any, name: str, args: Any, kwargs: Any, writes: bool, draws: bool) -> Call | None:
        if not internals.values_are_real():
            return None
        call = self._open(func, name, args, kwargs)
        call.writes, call.autocast = writes, global_state.autocast_now()
        if call.held and call.grad_enabled and (call.links or any(held.tensor.requires_grad for held in call.held)):
            for held in call.held:
                held.copy_if_within(_PLAIN_COPY_BYTES)
            if draws:
                call.random_state = global_state.random_state_now() + global_state.own_generator_state(
                    kwargs.get("generator")
                )
        return call

    def _record_finished(self, func: Any, name: str, args: Any, kwargs: Any, result: Any) -> None:
        call = self._open_plain(func, name, args, kwargs, False, False)
        if call is not None:
            self._close(call, args, result)

    def _record_bad_number(self, scalar: Tensor) -> None:
        self._record_finished(Tensor.detach, NUMBER_TAKEN, (scalar,), {}, scalar.detach())
        if self.on_bad_number is not None:
            self.on_bad_number()

    def _record_failure(self, func: Any, name: str, args: Any, kwargs: Any, kind: type[BaseException]) -> None:
        self.failed_call = call = self._open_plain(func, name, args, kwargs, False, False)
        if call is not None:
            call.failure = kind

    def _open_opaque(self, func: Any, name: str, args: Any, kwargs: Any, module: nn.Module | None) -> Call | None:
        if not internals.values_are_real():
            return None
        call = self._open(func, name, args, kwargs, opaque=True)
        if call.grad_enabled:
            bytes_left = _OPAQUE_COPY_BYTES
            for held in call.held:
                bytes_left -= held.copy_if_within(bytes_left)
        if module is not None:
            if self.before_first_module is not None:
                self.before_first_module()
                self.before_first_module = None
            call.modules = ModuleState(module, self._stand_in_for_attribute, call.grad_enabled or module.training)
            call.links += call.modules.links
        call.autocast = global_state.autocast_now()  # only now: the module's weights may be the first sign of a device
        self._inferences += module is not None and not call.grad_enabled
        if self.before_first_rollout is not None and self.is_in_rollout:
            self.before_first_rollout()
            self.before_first_rollout = None
        if module is None or not internals.draws_nothing(module):
            call.random_state = global_state.random_state_now()
        call.nodes = range(compat.next_node_number(), 1 << 62)
        return call

    def record_source(self, func: Any, name: str, where: Where, given: list[Tensor], results: list[Tensor]) -> None:
        """One entry for work that was not recorded. `func` makes the results of what it is given."""
        with self._lock:
            call = Call(func, name, self.next_order(), where, grad_enabled=False)
            call.template, call.default_device = self.capture((tuple(given), {}), call), internals.default_device()
            self._keep_outside_graph(call, dict(enumerate(results)), results)

    def capture(self, value: Any, call: Call) -> Any:
        call.may_hold_strangers = True
        return capture(value, partial(self._stand_in, call))

    def _stand_in(self, call: Call, tensor: Tensor) -> Placeholder:
        node = internals.node_of(tensor)
        if node is not None:
            link = self.link_to(tensor, node)
            if link is not None:
                call.links.append(link)
                return link
            held = Held(tensor.detach().requires_grad_(), untraced=True)
        else:
            held = Held(tensor)
            if id(tensor) in self.batch_marks.marks:
                held.source = self.batch_marks.source_of(tensor)
            if self._received:
                held.received = self.was_received(tensor)
        if not tensor.is_cpu:
            global_state.meet(tensor.device)
        call.held.append(held)
        return held

    def _stand_in_for_attribute(self, tensor: Tensor) -> Placeholder:
        if internals.node_of(tensor) is None:
            return Held(tensor)
        # Weak, or a module that keeps its last output would chain all its calls together.
        link = self.link_to(tensor) or Link(None, 0)
        link.weaken()
        return link

    def link_to(self, tensor: Tensor, node: Any = None) -> Link | None:
        node = node or internals.node_of(tensor)
        if node is None:
            return None
        tag = node.metadata.get(_TAG, {}).get(tensor.output_nr)
        if tag is not None:
            return Link(*tag)
        number = compat.node_number(node)
        for reference in reversed(self._opaque_calls):
            call = reference()
            if call is not None and number in call.nodes:
                return Link(
                    call, Escaped(number - call.nodes.start, node.name(), tensor.output_nr, tuple(tensor.shape))
                )
        # A view gets a new node when its base is written in place.
        base = internals.base_of(tensor)
        link = self.link_to(base) if base is not None else None
        if link is not None:
            link.view = (tensor.shape, tensor.stride(), tensor.storage_offset())
        return link

    def _close(self, call: Call, args: Any, result: Any) -> None:
        results = {0: result} if type(result) is Tensor else dict(enumerate(tensors_in(result)))
        if call.writes and args and isinstance(args[0], Tensor):
            base = internals.base_of(args[0])
            results = {WRITTEN: args[0]}
            if base is not None and internals.node_of(base) is not None:
                results[BASE_OF_WRITTEN] = base
        in_graph = False
        for slot, tensor in results.items():
            node = internals.node_of(tensor)
            if node is not None:
                in_graph = True
                node.metadata.setdefault(_TAG, {})[tensor.output_nr] = (call, slot)
                if not tensor.dim():
                    # One element of a large result must not keep the rest alive.
                    call.scalar = tensor.data if internals.base_of(tensor) is None else tensor.data.clone()
                    self.last_scalar = Link(call, slot), call.scalar
        if call.opaque:
            call.nodes = range(call.nodes.start, compat.next_node_number())
            if len(call.nodes) > compat.NODES_MADE_BY_ASKING and call.grad_enabled:
                self._opaque_calls.append(weakref.ref(call))
                self._lingering.append(call)
                in_graph = True
        if in_graph and self.keeps_outputs:
            call.outputs = {slot: weakref.ref(tensor) for slot, tensor in results.items()}
        if in_graph:
            self._last_graph_order = call.order
        elif results:
            self._keep_outside_graph(call, results, result)

    def _keep_outside_graph(self, call: Call, results: dict[int, Tensor], result: Any) -> None:
        call.in_graph = False
        if call.opaque and self.on_inference is not None:
            self.on_inference(call, result)
        if self._last_graph_order and call.order - self._last_graph_order > _LINGER:
            self._release()
        call.results = {slot: Held(tensor) for slot, tensor in results.items()}
        if self._received and any(held.received for held in call.held):
            for tensor in results.values():
                self._remember_received(tensor)
        for held in call.held:
            if held.source is not None:
                self.batch_marks.derive(results.values(), held.source, call.name in MOVES and held is call.held[0])
                break
        for link in call.links:
            link.weaken()
        call.weaken_model()
        self.recent_calls.add(call)


def _is_view_attribute(name: str, owner: Any, result: Any) -> bool:
    """`.grad` is none, and would record the parameter as its source. A weight's `.data` is there to be written."""
    if isinstance(result, Tensor) and internals.node_of(result) is not None:
        return True
    return name in VIEW_ATTRIBUTES and type(owner) is Tensor and not (owner.requires_grad and owner.is_leaf)


def _may_hold_tensors(result: Any) -> bool:
    if isinstance(result, Tensor):
        return True
    return isinstance(result, (tuple, list)) and any(isinstance(item, Tensor) for item in result[:4])


for _passes_calls_on in (Tape.__torch_function__, Tape.call_opaque):
    compat.never_compile(_passes_calls_on)
