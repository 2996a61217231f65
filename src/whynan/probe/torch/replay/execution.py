"""One replay in progress: fill in each recorded call's inputs, call it, and judge the result."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...core.base.errors import NotRun
from ...core.base.locations import Where
from ...core.trace.graph import Input, Role
from ..base import active_remedies, compat, global_state, internals, measure
from ..base.arguments import rebuild, tensors_in
from ..record.calls import BASE_OF_WRITTEN, WRITTEN, Call, Escaped, Held, Link, modules_of
from ..record.program import Program
from . import low_memory, threads
from .intercept import Interceptor
from .intervention import Intervention, Result
from .sandbox import World


class ReachedBackward(BaseException):
    """Ends a call that runs its own backward pass, at that pass. No `except Exception` of the user's stops it."""


class _Active(threading.local):
    run: Run | None = None


active = _Active()


class Run:
    def __init__(
        self, program: Program, world: World, intervention: Intervention, deadline: float, undo: contextlib.ExitStack
    ) -> None:
        self.program, self.world, self.undo = program, world, undo
        self.call: Call | None = None
        self._intervention = intervention
        self._results: dict[int, dict[Any, Tensor]] = {}
        self._leaves: dict[int, Tensor] = dict(self.world.stand_ins)
        self._prepares = intervention.prepares_batch
        self._interceptor = None
        self._is_whole = False
        # With no mode at all, the replay runs the very kernels, compiled ones too, that the step ran.
        split = world.split if world.split.is_in_use else None
        must_watch = not intervention.is_live and (world.written is None or world.communicates or split)
        if intervention.op_hooks or intervention.function_mode or intervention.uncompiled or must_watch:
            undo.enter_context(compat.uncompiled())
            self._interceptor = Interceptor(intervention.op_hooks, deadline, undo, split)
            world.split.begin(intervention.gathered, undo)

    def close(self) -> None:
        if self._interceptor is not None and self._interceptor.met_collective:
            self.world.communicates = True
        # A replay that ended early may not have seen all that the step writes, or that it communicates.
        if self._interceptor is not None and not self.world.written and (self._is_whole or not self.world.is_in_job):
            self.world.written = [tensor.data for tensor in self._interceptor.written]
        self._results.clear()

    def locate(self) -> tuple[Where, list[str]]:
        """The replayed code that is running now, and the paths of the modules around it, innermost first."""
        frame = sys._getframe()
        modules = internals.modules_running(frame, _OWN_FRAMES)
        paths = [self.world.path_of(module) for module in modules]
        return internals.LOCATOR.locate(frame, _OWN_FRAMES), paths

    def to_goal(self, backward: Callable[[list[Tensor], Any], None] | None = None) -> Result:
        """`backward` takes the place of the replay's own pass."""
        program = self.program
        calls = program.with_makers(program.calls) if self._prepares else program.calls
        escapes = [link for call in calls for link in call.links] + _links_in(program.goal)
        done = program.makers_done_after(calls)
        try:
            for call in calls:
                self._execute(call, escapes)
                self._free(done.get(call.order, ()))
            goal = program.read_goal() if program.read_goal else tensors_in(rebuild(program.goal, self._fill))
            seeds = rebuild(program.seeds, self._fill)
        except ReachedBackward as reached:
            goal, seeds = reached.args
        except Exception as error:
            if self.call is None or self.call.failure is not type(error):
                raise
            return Result(what=f"{type(error).__name__} raised again", raised=True)
        self.call = None
        losses = [tensor for tensor in goal if tensor.numel() == 1]
        loss = sum(measure.read(losses, [])[0]) if losses and not program.is_update else None
        bad = next((tensor for tensor in (goal if seeds is None else losses) if not measure.is_finite(tensor)), None)
        result = Result(loss)
        differentiates = self._intervention.differentiates_bad_loss if bad is not None else True
        if backward is not None:
            backward(goal, seeds)
        elif seeds is not None and differentiates and not self._intervention.forward_only:
            result = self._differentiate(goal, seeds, loss)
            self._is_whole = True
        if bad is not None:
            result = Result(loss, bad, "the result is not finite" if loss is None else f"loss {loss}")
        result.goal = goal
        if self._intervention.keeps_effects:
            modules = modules_of(program.calls)
            result.outputs = dict(self._results)
            result.buffers = {(id(m), name): kept for m in modules for name, kept in internals.buffers_of(m).items()}
        return result

    def _differentiate(self, roots: list[Tensor], seeds: Sequence[Tensor | None], loss: float | None) -> Result:
        factor = self._intervention.seed_factor
        # Moved before it is widened, since its own device may lack the root's dtype.
        moved = [torch.ones_like(root) if seed is None else seed.to(root.device) for root, seed in zip(roots, seeds)]
        seeds = [seed.to(root.dtype) * factor for root, seed in zip(roots, moved)]
        leaves = [leaf for leaf in self.program.leaves if id(leaf) not in self.world.split.managed]
        collectors = [self._intervention.stand_in(self._leaves.get(id(leaf), leaf)) for leaf in leaves]
        if not self._intervention.keeps_gradients and self.program.gradient_ceiling is None:
            low_memory.drop_finite_gradients(collectors, self.undo)
        with self._modes():
            compat.run_backward(
                tuple(roots), tuple(seeds), False, False, (), allow_unreachable=True, accumulate_grad=True
            )
        gradients = []
        for leaf in leaves:
            gradient = self._intervention.stand_in(self._leaves.get(id(leaf), leaf)).grad
            gradients.append(leaf.grad if gradient is None else gradient)
        bad = [gradient for gradient in gradients if gradient is not None and not measure.is_finite(gradient)]
        if self.world.split.bad_gradients:
            return Result(loss, self.world.split.bad_gradients[0], "a gradient is not finite", gradients)
        if bad:
            return Result(loss, bad[0], f"{len(bad)} of {len(gradients)} gradients not finite", gradients)
        ceiling = self.program.gradient_ceiling
        if ceiling is not None:
            norm = measure.total(measure.read([], [gradient for gradient in gradients if gradient is not None])[1])
            if norm > ceiling:
                return Result(loss, None, f"gradient norm {norm:.3g}", gradients)
        return Result(loss, gradients=gradients)

    def check_preparation(self) -> None:
        """Keep the data code only where running it again gives what the step was given."""
        program = self.program
        calls = program.with_makers(program.calls)
        makers = {call.order for call in program.with_makers(maker for maker, _ in program.made_by.values())}
        self._prepares, done = True, program.makers_done_after(calls)
        for call in calls:
            for held in call.held:
                self._check_maker(held)
            if call.order in makers:
                with contextlib.suppress(Exception):  # its inputs are gone; what it made is taken as recorded
                    self._execute(call, [link for other in calls for link in other.links] if call.opaque else [])
            self._free(done.get(call.order, ()))

    def _free(self, orders: Iterable[int]) -> None:
        """The script did not hold all that its data code made at once, and it may not fit."""
        for order in orders:
            self._results.pop(order, None)

    def _check_maker(self, held: Held) -> None:
        program = self.program
        repeated = None
        if held in program.made_by:
            maker, slot = program.made_by[held]
            repeated = self._results.get(maker.order, {}).get(slot)
            if repeated is not None and (held.is_stale or measure.is_same(repeated, held.tensor)):
                return
            # The same call on the same inputs gave something else the first time, so the device is a suspect.
            if repeated is not None and not repeated.is_cpu and not program.descends_from_model(held):
                return
        if repeated is not None or program.descends_from_model(held):
            program.untraced.add(held)
            if held in program.made_by and not measure.is_finite(held.tensor):
                program.computed_at[held] = program.made_by[held][0].where
        program.made_by.pop(held, None)

    def _execute(self, call: Call, links: list[Link]) -> None:
        self.call = call
        args, kwargs = rebuild(call.template, self._fill)
        if call.modules is not None:
            args = (args[0]() if type(args[0]) is weakref.ref else args[0], *args[1:])
        if call.modules is not None and not self._intervention.is_live:
            call.modules.install(self._fill_attribute, self._adapt_buffer)
            self.world.split.uncover()
            self._intervention.installed(call)
        global_state.set_random_state(call.random_state)
        if self._intervention.seed is not None:
            torch.manual_seed(self._intervention.seed + call.order)
        wanted = (
            [link.slot for link in links if type(link.slot) is Escaped and link.call is call] if call.opaque else []
        )
        collector = _Collector() if wanted else contextlib.nullcontext()
        first_node = compat.next_node_number()
        autocast, device = global_state.autocast_as(call.autocast), global_state.default_device_as(call.default_device)
        with torch.set_grad_enabled(call.grad_enabled), autocast, device, self._modes(), collector:
            result = self._invoke_with_replicas(call, args, kwargs)
        results: dict[Any, Tensor] = dict(enumerate(tensors_in(result)))
        if call.writes and isinstance(args[0], Tensor):
            base = internals.base_of(args[0])
            results.update({WRITTEN: args[0], BASE_OF_WRITTEN: args[0] if base is None else base})
        if isinstance(collector, _Collector):
            results.update({slot: collector.find(slot, first_node) for slot in wanted})
        self._results[call.order] = results

    def _invoke_with_replicas(self, call: Call, args: Any, kwargs: Any) -> Any:
        interceptor = self._interceptor
        with contextlib.ExitStack() as undo:
            if interceptor is not None and call.opaque:
                threads.follow(undo, self._modes, lambda: interceptor.ops_begun)
            return _invoke(call.func, args, kwargs)

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        function_mode = self._intervention.function_mode
        name, nothing = self.call.name if self.call else "backward", contextlib.nullcontext()
        with self._interceptor or nothing, active_remedies.around(name), function_mode or nothing:
            yield

    def _fill(self, placeholder: Link | Held) -> Tensor:
        if isinstance(placeholder, Link):
            call = placeholder.call
            if call is None or placeholder.slot not in self._results.get(call.order, {}):
                raise NotRun("the step uses a part of the graph that is no longer recorded")
            tensor = self._results[call.order][placeholder.slot]
            return tensor.as_strided(*placeholder.view) if placeholder.view else tensor
        held = placeholder
        if held.tensor.requires_grad and id(held.tensor) in self._leaves:
            return self._leaves[id(held.tensor)]
        given = self._describe(held)
        if self._prepares and held in self.program.made_by:
            maker, slot = self.program.made_by[held]
            tensor = self._results[maker.order][slot]
        else:
            tensor = self._intervention.given(self._recorded(held), held, given)
        if given.role in (Role.BATCH, Role.UNTRACED) and self.call is not None:
            enters = self._intervention.enters_graph if self.call.in_graph else self._intervention.enters_data_code
            tensor = enters(tensor, given)
            if self.call.in_graph and self._intervention.narrow is not None:
                tensor = self._intervention.narrow(tensor)
        if held.tensor.requires_grad and not self.program.is_update:
            tensor = self._leaves[id(held.tensor)] = (
                tensor if tensor is held.tensor else tensor.detach().requires_grad_()
            )
        return tensor

    def _recorded(self, held: Held) -> Tensor:
        if held in self.program.substitutes:
            return self._own(self.program.substitutes[held].clone())
        if held.is_gone:
            raise NotRun("an input was too large to keep")
        tensor = held.tensor
        if self.program.is_update:
            overwritten = held.is_stale and tensor.is_floating_point()
            return self._own(tensor.detach().nan_to_num(0, 0, 0) if overwritten else tensor.detach().clone())
        if tensor.requires_grad or isinstance(tensor, nn.Parameter):
            return tensor
        if held.is_stale:
            raise NotRun("an input was overwritten in place after the step read it")
        if held.received:  # what is bad in it is for the rank that sent it to answer for
            self.world.communicates = True
            tensor = tensor if measure.is_finite(tensor) else tensor.nan_to_num(1, 1, -1)
        return self._own(tensor.clone())

    def _own(self, tensor: Tensor) -> Tensor:
        if self._interceptor is not None:
            self._interceptor.adopt(tensor)
        return tensor

    def _describe(self, held: Held) -> Input:
        call = self.call
        if held.identity in self.program.slots:
            return self.program.slots[held.identity]
        is_weight = isinstance(held.tensor, nn.Parameter) or any(held.tensor is leaf for leaf in self.program.leaves)
        if is_weight:
            return Input(Role.WEIGHT)
        if call is not None and not held.untraced and (name := call.lent_weights().get(held)):
            return Input(Role.WEIGHT, name)
        if self.program.is_update:  # what it overwrote stands for the weight, and is made finite
            return Input(Role.WEIGHT if held.is_stale or measure.is_finite(held.tensor) else Role.UNTRACED)
        role = Role.UNTRACED if held.untraced or held.received or held in self.program.untraced else Role.BATCH
        if call is None or held not in call.held:
            return Input(role)
        source, model = self.program.may_come_from.get(held), self.program.computed_at.get(held)
        made = self.program.without_data.get(held)
        return Input(
            role,
            input_name(call, held),
            call.where.site,
            may_come_from=source.where.site if source else None,
            is_pattern=held in self.program.patterns,
            computed_at=model.site if model else None,
            holds_data=made is None,
            drawn_at=made.drawn_at.site if made and made.drawn_at else None,
        )

    def _fill_attribute(self, placeholder: Link | Held) -> Tensor:
        if isinstance(placeholder, Held) and not placeholder.is_gone:
            return placeholder.tensor
        try:
            return self._fill(placeholder)
        except NotRun:
            raise LookupError from None

    def _adapt_buffer(self, module: nn.Module, name: str, tensor: Tensor) -> Tensor:
        return self._own(self._intervention.buffer(module, name, tensor))


def input_name(call: Call, held: Held) -> str:
    keyword = next((name for name, value in call.template[1].items() if value is held), None)
    return f"{keyword or f'input {call.held.index(held)}'} of {call.name}"


def _invoke(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


_OWN_FRAMES = frozenset({id(_invoke.__code__), id(compat.ENGINE_CODE)})


def _links_in(template: Any) -> list[Link]:
    found: list[Any] = []
    rebuild(template, found.append)  # type: ignore[arg-type]
    return [placeholder for placeholder in found if isinstance(placeholder, Link)]


class _Collector(TorchFunctionMode):
    """Sees the tensors made inside a module, to find again those that escaped from it."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not compat.is_compiling():
            self._seen += tensors_in(result)
        return result

    def find(self, wanted: Escaped, first_node: int) -> Tensor:
        shaped = [t for t in self._seen if t.grad_fn is not None and t.shape == wanted.shape]
        alike = [t for t in shaped if t.grad_fn.name() == wanted.node_name and t.output_nr == wanted.output]  # type: ignore[union-attr]
        if not shaped:
            raise NotRun("a tensor that left a module by a side door was not found again")
        # Interventions add nodes, so the offset is a guide and no more.
        return min(alike or shaped, key=lambda t: abs(compat.node_number(t.grad_fn) - first_node - wanted.node_offset))
