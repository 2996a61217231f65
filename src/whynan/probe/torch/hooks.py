"""Every place where the probe enters PyTorch. Each hook runs the original, whatever happens to the probe."""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import sys
import weakref
from typing import Any, Callable

import torch
from torch import nn

from ..core.base import process
from ..core.base.errors import NotRun
from ..core.data import left_out
from ..core.session import Session
from ..import_hooks import when_imported
from . import cpu_only, engine_hooks
from .base import active_remedies, compat, devices, distributed_internals, internals, legacy, loader_internals
from .base.active_remedies import COMPILED
from .base.compat import is_compiling
from .diagnose.tracing import custom_kernels
from .heal import remedies
from .monitor import crash, saved_copies
from .monitor.backward import Watch
from .monitor.updates import SOUND_STATE
from .record import rollouts
from .record.calls import FUNCTIONAL_CALL
from .record.deliveries import Deliveries
from .record.tape import Tape
from .replay import execution
from .stop import trained_models

Function = Callable[..., Any]
_NOTHING = contextlib.nullcontext()
# By module: the functions that save what they are given first, and those that read a checkpoint.
_CHECKPOINT_FUNCTIONS = {
    "torch": (["save"], ["load"]),
    "safetensors.torch": (["save_file"], ["load_file"]),
    "torch.distributed.checkpoint.state_dict_saver": (["save", "async_save"], []),
}
_CONTENT_NAMES, _TARGET_NAMES = ("obj", "tensors", "state_dict"), ("f", "filename", "checkpoint_id")


def install(session: Session) -> None:
    probe, patcher = _Probe(session), session.patcher
    probe.patch(nn.Module, "__call__", probe.module_call)
    probe.patch(nn.utils.stateless, "_functional_call", probe.functional_call)
    probe.patch(*compat.backward_patch_point(patcher), probe.backward)
    probe.patch(torch.Tensor, "backward", probe.unrecorded)  # only spares it the detour through the tape's mode
    probe.patch(torch.optim.Optimizer, "_patch_step_function", probe.optimizer_made)
    probe.patch(torch.optim.Optimizer, "load_state_dict", probe.state_loading)
    probe.patch(torch.optim.Optimizer, "zero_grad", probe.unrecorded)
    probe.patch(nn.Module, "zero_grad", probe.unrecorded)
    probe.patch(compat.GradScaler, "scale", probe.loss_scaling)
    probe.patch(torch.cuda.CUDAGraph, "capture_end", probe.capture_ending)
    probe.patch(torch.cuda.CUDAGraph, "replay", probe.graph_replay)
    probe.patch(torch, "compile", probe.compiler)
    probe.patch(nn.Module, "eval", probe.evaluating)
    probe.patch(nn.Module, "__setstate__", probe.module_copying)
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        probe.patch(nn.utils, name, probe.clipping)
    probe.patch(nn.Module, "load_state_dict", probe.module_loading)
    for name, (savers, loaders) in _CHECKPOINT_FUNCTIONS.items():
        when_imported(name, functools.partial(probe.follow_checkpoints, savers, loaders), patcher)
    when_imported("torch.distributed.pipelining", functools.partial(engine_hooks.follow_pipelines, probe), patcher)
    when_imported("deepspeed", functools.partial(engine_hooks.follow_deepspeed, probe), patcher)
    probe.patch(torch.utils.data._utils.worker, "_worker_loop", probe.loader_worker)
    probe.patch(loader_internals.Pass, "_next_index", probe.drawing)
    probe.patch(loader_internals.Pass, "__next__", probe.delivering)
    probe.patch(loader_internals.StreamFetcher, "fetch", probe.streaming)
    if not session.settings.heal:
        probe.patch(internals.BatchFetcher, "fetch", probe.fetching)
    patcher.replace(
        torch.overrides, "has_torch_function", _OverrideTest(probe.tape, torch.overrides.has_torch_function)
    )
    patcher.on_leaving(internals.scripts_as(torch.overrides.has_torch_function, "aten::has_torch_function"))
    apply = _wrapped(compat.unbound_apply(), probe.function_apply)
    patcher.replace(torch.autograd.Function, "apply", classmethod(compat.picklable_apply(apply)))
    legacy.show_indexing_to_modes(patcher, compat.with_function_modes, compat.never_compile)
    if torch.distributed.is_available():
        distributed_internals.on_receipt(probe.tape.note_received, patcher)
    patcher.follow(probe.forked, probe.finish, trampoline="handle_torch_function")
    if patcher.is_temporary:
        probe.adopt_optimizers()
    if session.settings.seed is not None:
        torch.manual_seed(session.settings.seed)
        process.seed_generators(session.settings.seed)
    if session.settings.cpu_only:
        cpu_only.install()
    active_remedies.withdraw = functools.partial(remedies.withdraw, session)
    probe.tape.before_first_rollout = probe.follow_distributions
    probe.apply_given_remedies()
    probe.tape.on = True  # last, so that hooks of a half-done installation stay idle
    probe.tape.start_on_this_thread()


def _wrapped(original: Function, wrap: Callable[[Function], Function]) -> Function:
    wrapper = wrap(original)
    compat.never_compile(wrapper)
    return functools.wraps(original)(wrapper)


def _argument(args: Any, kwargs: dict[str, Any], place: int, names: tuple[str, ...]) -> Any:
    return args[place] if len(args) > place else next((kwargs[name] for name in names if name in kwargs), None)


class _OverrideTest:
    """The Transformer layers leave their fast path under any function mode, which changes padded outputs.

    It equals the original, because the compiler makes a table of what stands in this place, and meets both.
    """

    def __init__(self, tape: Tape, original: Function) -> None:
        self._tape, self._original, self.__name__ = tape, original, original.__name__

    def __call__(self, values: Any) -> Any:
        if is_compiling() or internals.function_modes() != [self._tape]:
            return self._original(values)
        paused = self._tape.pause()
        try:
            return self._original(values)
        finally:
            self._tape.resume(paused)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> Any:
        return operator.getitem, ((self._original,), 0)


class _Probe:
    """Each method that takes `original` returns its replacement."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.tape = Tape(self._fail)
        self.watch = Watch(session, self.tape, self.guarded)
        self._deliveries = Deliveries(self.tape.batch_marks, self._stop_watching)
        self._adopted: weakref.WeakSet[Any] = weakref.WeakSet()
        # While an engine is in its own `backward`: the passes whose gradients it has yet to reduce.
        self.postponed: list[tuple[Any, ...]] | None = None
        session.patcher.on_leaving(self.release_optimizers)  # the last thing undone

    def patch(self, owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
        self.session.patcher.replace(owner, name, _wrapped(getattr(owner, name), wrap))

    def follow_distributions(self) -> None:
        for kind, name in rollouts.methods_of_distributions():
            self.patch(kind, name, functools.partial(rollouts.unrecorded_in_a_rollout, self.tape))

    def adopt_optimizers(self) -> None:
        """Those that an earlier cell made. A scheduler's wrapper holds on to the `step` that it first found."""
        for optimizer in [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]:
            self._adopt(optimizer)
            internals.point_scheduler_at(optimizer, type(optimizer).step)

    def _adopt(self, optimizer: Any) -> None:
        self.watch.optimizers.add(optimizer)
        self._adopted.add(optimizer)
        kind = type(optimizer)
        if getattr(kind.step, "watched_by", None) is not self:
            beneath = getattr(kind.step, "__wrapped__", None)
            self.patch(kind, "step", self.optimizer_step)
            kind.step.watched_by = self
            if compat.COMPILER_MAY_UNWRAP_STEP and beneath is not None:
                kind.step.__wrapped__ = _wrapped(beneath, self.optimizer_step)
                kind.step.__wrapped__.watched_by = self

    def release_optimizers(self) -> None:
        for optimizer in self._adopted:
            internals.point_scheduler_at(optimizer, type(optimizer).step)

    def _fail(self, error: BaseException) -> None:
        if devices.has_asserted(error):  # the script's next call will raise it too
            self.session.give_up(devices.AFTER_AN_ASSERTION)
        else:
            self.session.fail(error)
        self.tape.on = False

    @compat.hidden_from_compiler
    def guarded(self, check: Function, *args: Any) -> Any:
        paused = self.tape.pause()
        try:
            return self._guarded_in_pause(check, *args)
        finally:
            self.tape.resume(paused)

    @compat.hidden_from_compiler
    def _guarded_in_pause(self, check: Function, *args: Any) -> Any:
        if not self.session.active or execution.active.run is not None:
            return None
        try:
            return check(*args) if internals.values_are_real() else None
        except Exception as error:
            self._fail(error)
            return None

    @compat.hidden_from_compiler
    def _while_capturing(self, note: Function, *args: Any) -> None:
        """`note` must read nothing from the device."""
        try:
            if self.session.active:
                note(*args)
        except Exception as error:
            self._fail(error)

    @compat.hidden_from_compiler
    def settle_late_checks(self) -> None:
        """Before the script changes or saves what they are about."""
        if self.watch.bad_steps.late:
            self.guarded(self.watch.bad_steps.late.settle)

    def apply_given_remedies(self) -> None:
        """An out-of-tree device exists only once the script has loaded it, so what fails now waits for the model."""
        waiting = self.session.given_remedies

        def install(is_last_chance: bool) -> None:
            for remedy in list(waiting):
                try:
                    remedies.install(remedy)
                    waiting.remove(remedy)
                except NotRun as reason:
                    if is_last_chance:
                        self.session.note(remedy.summary, f"A remedy was not applied: {reason}.")

        install(False)
        if waiting:
            self.tape.before_first_module = functools.partial(install, True)

    def module_call(self, original: Function) -> Function:
        tape, thread = self.tape, self.tape.thread

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or thread.busy or not tape.on:
                return original(*args, **kwargs)
            return tape.call_opaque(original, type(args[0]).__name__, args, kwargs, args[0])

        return call

    def functional_call(self, original: Function) -> Function:
        """Seen as a call of its module alone, it would be replayed with that module's own weights."""
        tape, thread = self.tape, self.tape.thread

        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or thread.busy or not tape.on or not isinstance(module, nn.Module):
                return original(module, *args, **kwargs)
            return tape.call_opaque(original, FUNCTIONAL_CALL, (module, *args), kwargs, module)

        return call

    def _opaque(self, original: Function, name: str) -> Function:
        tape, thread = self.tape, self.tape.thread

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or thread.busy or not tape.on:
                return original(*args, **kwargs)
            return tape.call_opaque(original, name, args, kwargs)

        return call

    def function_apply(self, original: Function) -> Function:
        tape, thread, followed = self.tape, self.tape.thread, functools.partial(custom_kernels.apply_function, original)

        def apply(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not tape.on:
                return original(*args, **kwargs)
            if thread.busy:
                return followed(*args, **kwargs)
            return tape.call_opaque(followed, args[0].__name__, args, kwargs)

        return apply

    def compiler(self, original: Function) -> Function:
        def compile_and_wrap(*args: Any, **kwargs: Any) -> Any:
            compiled = original(*args, **kwargs)
            # With no function given, the result is a decorator that comes back here.
            if is_compiling() or isinstance(compiled, (nn.Module, type)) or not (args or kwargs.get("model")):
                return compiled
            name = COMPILED + getattr(compiled, "__name__", "function")
            return _wrapped(compiled, lambda function: self._opaque(function, name))

        return compile_and_wrap

    def backward(self, original: Function) -> Function:
        watch, guarded = self.watch, self._guarded_in_pause

        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            if internals.in_backward() or not _is_training_step(args, kwargs):
                return original(roots, *args, **kwargs)
            run = execution.active.run
            if run is not None and run.program.goal_is_inside:
                raise execution.ReachedBackward(list(roots), args[0])
            paused = self.tape.pause()
            try:
                begun = guarded(watch.before_backward, roots, args[0])
                if begun is None and internals.is_capturing():
                    self._while_capturing(watch.graphs.backward_captured, roots)
                try:
                    result = (
                        active_remedies.call(original, "backward", (roots, *args), kwargs)
                        if active_remedies.in_force
                        else original(roots, *args, **kwargs)
                    )
                except RuntimeError as error:
                    if begun is not None:
                        guarded(watch.backward_raised, begun, error)
                    raise
                if begun is not None and self.postponed is not None:
                    self.postponed.append((begun, result, args[1]))
                elif begun is not None:
                    guarded(watch.after_backward, begun, result, args[1])
                return result
            finally:
                self.tape.resume(paused)

        return run_backward

    def optimizer_made(self, original: Function) -> Function:
        def patch_step(optimizer: Any) -> None:
            original(optimizer)
            self.settle_late_checks()
            self._adopt(optimizer)
            self.guarded(self.tape.weaken_models)  # a new fold or trial may be starting
            self.guarded(self.watch.updates.optimizer_made)
            self.guarded(self.watch.past.optimizer_made, optimizer)

        return patch_step

    def state_loading(self, original: Function) -> Function:
        def load_state_dict(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and (record := self.watch.optimizers.record_of(optimizer)) is not None:
                record.has_unread_state = True
            return original(optimizer, *args, **kwargs)

        return load_state_dict

    def optimizer_step(self, original: Function) -> Function:
        watch, tape, guarded = self.watch, self.tape, self._guarded_in_pause

        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            record = None if is_compiling() else watch.optimizers.record_of(optimizer)
            if record is None or record.is_updating:
                return original(optimizer, *args, **kwargs)
            if execution.active.run is not None:
                raise NotRun("the step updates weights before its backward pass")
            paused = tape.pause()
            record.is_updating = True
            try:
                if args or kwargs or record.has_unread_state or not watch.updates.is_idle:
                    closure = args[0] if args else kwargs.get("closure")
                    if callable(closure):
                        watched = self._watched_closure(closure, optimizer, paused)
                        args, kwargs = ((watched, *args[1:]), kwargs) if args else ((), {**kwargs, "closure": watched})
                    state = guarded(watch.updates.begin_update, optimizer, record, callable(closure))
                else:
                    state = SOUND_STATE
                with active_remedies.with_limited_rates(optimizer) if active_remedies.rate_limits else _NOTHING:
                    result = original(optimizer, *args, **kwargs)
                if state is not None:
                    guarded(watch.updates.after_update, optimizer, *state)
                return result
            finally:
                record.is_updating = False
                tape.resume(paused)

        return step

    @compat.hidden_from_compiler
    def _watched_closure(self, closure: Function, optimizer: Any, paused: tuple[bool, int | None]) -> Function:
        def watched_closure() -> Any:
            self.tape.resume(paused)
            try:
                loss = closure()
            finally:
                self.tape.pause()
            self._guarded_in_pause(self.watch.updates.before_update, optimizer)
            return loss

        return watched_closure

    def unrecorded(self, original: Function) -> Function:
        """For what touches every weight, and computes nothing that a replay needs."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            paused = self.tape.pause()
            try:
                return original(*args, **kwargs)
            finally:
                self.tape.resume(paused)

        return call

    def evaluating(self, original: Function) -> Function:
        def evaluate(module: Any) -> Any:
            if not is_compiling():
                self.watch.past.eval_called_at = internals.LOCATOR.here()
            return original(module)

        return evaluate

    def module_copying(self, original: Function) -> Function:
        def set_state(module: Any, state: Any) -> Any:
            if not is_compiling():
                trained_models.copied[id(module)] = module
            return original(module, state)

        return set_state

    def clipping(self, original: Function) -> Function:
        def clip(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self.tape.thread.busy:
                return original(*args, **kwargs)
            if self.watch.bad_steps.late.has_backward_pass:
                self.settle_late_checks()
            rest, recent_calls = args[1:], self.tape.recent_calls
            options = {name: value for name, value in kwargs.items() if name != "parameters"}
            self.watch.bad_steps.log.clipped(lambda weights: original(weights, *rest, **options))
            reads = recent_calls.gradient_reads
            norm = original(*args, **kwargs)
            recent_calls.gradient_reads = reads  # a clip leaves sound gradients sound
            return norm

        return clip

    def loss_scaling(self, original: Function) -> Function:
        def scale(scaler: Any, outputs: Any) -> Any:
            if not is_compiling():
                self.guarded(self.watch.loss_scaled, scaler, outputs)
                if internals.is_capturing():
                    self._while_capturing(self.watch.graphs.loss_scaled, outputs)
            return original(scaler, outputs)

        return scale

    def capture_ending(self, original: Function) -> Function:
        def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(graph, *args, **kwargs)
            finally:
                self.guarded(self.watch.graphs.capture_ended, graph)

        return capture_end

    def graph_replay(self, original: Function) -> Function:
        def replay_graph(graph: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(graph, *args, **kwargs)
            if self.watch.graphs.is_step(graph):
                self.guarded(self.watch.graphs.replayed, graph)
            return result

        return replay_graph

    def follow_checkpoints(self, savers: list[str], loaders: list[str], module: str) -> None:
        for names, wrap in ((savers, self.saving), (loaders, self.loading)):
            for name in names:
                if hasattr(sys.modules[module], name):
                    self.patch(sys.modules[module], name, wrap)

    def saving(self, original: Function) -> Function:
        unrecorded = self.unrecorded(original)

        def save(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                self.settle_late_checks()
                self.guarded(self._before_save, args, kwargs)
            return unrecorded(*args, **kwargs)

        compat.never_compile(unrecorded)
        return save

    def _before_save(self, args: Any, kwargs: dict[str, Any]) -> None:
        updates, content = self.watch.updates, _argument(args, kwargs, 0, _CONTENT_NAMES)
        target = _argument(args, kwargs, 1, _TARGET_NAMES) or getattr(kwargs.get("storage_writer"), "path", None)
        updates.measure_again()
        updates.check_weights_updated_by_hand()
        saved, trained = self.watch.checkpoints.before_save(content, target, updates.updated_by_hand)
        if saved and self.session.stopping.weights_finite:
            saved_copies.examine(self.watch.bad_steps, saved, trained)

    def loading(self, original: Function) -> Function:
        def load(*args: Any, **kwargs: Any) -> Any:
            content = original(*args, **kwargs)
            if not is_compiling():
                self.guarded(self.watch.checkpoints.file_read, _argument(args, kwargs, 0, _TARGET_NAMES))
            return content

        return load

    def module_loading(self, original: Function) -> Function:
        def load_state_dict(module: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                self.settle_late_checks()
            result = original(module, *args, **kwargs)
            if not is_compiling():
                self.guarded(self.watch.checkpoints.module_loaded, module)
                self.guarded(self.watch.updates.measure_again)
            return result

        return load_state_dict

    def fetching(self, original: Function) -> Function:
        watch, tape, thread = self.watch, self.tape, self.tape.thread

        def fetch(fetcher: Any, indices: Any) -> Any:
            if is_compiling() or thread.busy or not (tape.on and thread.taping):
                return original(fetcher, indices)
            return watch.loaders.fetch(original, fetcher, indices)

        return fetch

    def loader_worker(self, original: Function) -> Function:
        def work(*args: Any, **kwargs: Any) -> Any:
            self._stop_watching()
            return original(*args, **kwargs)

        return work

    def _stop_watching(self) -> None:
        self.session.active = False
        self.tape.stop()

    def drawing(self, original: Function) -> Function:
        def next_index(loading: Any) -> Any:
            indices = original(loading)
            return (self.guarded(self._deliveries.drawn, loading, indices) or (indices,))[0]

        return next_index

    def delivering(self, original: Function) -> Function:
        def deliver(loading: Any) -> Any:
            batch = original(loading)
            self.guarded(self._deliveries.delivered, loading, batch)
            return batch

        return deliver

    def streaming(self, original: Function) -> Function:
        def fetch(fetcher: Any, indices: Any) -> Any:
            if left_out.names_in_streams():  # also in a worker, which is not watched
                loader_internals.wrap_stream(fetcher, left_out.FilteredStream)
            return original(fetcher, indices)

        return fetch

    def forked(self) -> None:
        self.session.restart()
        self.tape.clear()
        self.watch.restart()

    def finish(self) -> None:
        self.session.stopping.begin_ending()
        self.settle_late_checks()
        self.guarded(crash.examine, self.watch)
        self.tape.stop()
        self.session.finish()
        self.watch.release()


@compat.hidden_from_compiler
def _is_training_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """`backward` is one. `autograd.grad` is one if it ends the graph and asks for the gradients of weights."""
    if kwargs.get("accumulate_grad"):
        return True
    seeds, _, creates_graph, inputs, *_ = args
    asks_for_weights = not creates_graph and any(isinstance(leaf, nn.Parameter) for leaf in inputs)
    return asks_for_weights and not any(map(internals.is_batch_of_seeds, seeds))


compat.never_compile(_OverrideTest.__call__)
compat.never_compile(internals.in_backward)
compat.never_compile(custom_kernels.apply_function)
compat.never_compile(internals.function_modes)
