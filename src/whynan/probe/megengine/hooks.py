"""Every place where the probe enters MegEngine. Each hook runs the original, whatever happens to the probe."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Sequence
from typing import Any, Callable

import megengine
from megengine.autodiff import GradManager
from megengine.data import DataLoader
from megengine.data.sampler import MapSampler
from megengine.module import Module
from megengine.optimizer import Optimizer

from ..core.base import process
from ..core.base.patcher import Patcher
from ..core.session import Session
from .base import internals
from .detect import refusals
from .monitor import Watch
from .record.deliveries import LoaderPass
from .record.tape import Tape

Function = Callable[..., Any]


def install(session: Session) -> None:
    probe, patch = _Probe(session), session.patcher.wrap
    patch(GradManager, "record", probe.recording)
    patch(GradManager, "_do_record", probe.attaching)
    patch(GradManager, "backward", probe.backward)
    patch(GradManager, "release", probe.releasing)
    patch(Optimizer, "step", probe.optimizer_step)
    patch(Module, "__call__", probe.module_call)
    patch(internals.Function, "__call__", probe.function_call)
    patch(megengine.Tensor, "detach", probe.detach)
    patch(megengine.Tensor, "_reset", probe.assignment)
    if hasattr(megengine.Tensor, "_set_name"):
        patch(megengine.Tensor, "_set_name", probe.naming)
    patch(megengine.jit.trace, "__call__", probe.traced_call)
    patch(DataLoader, "__iter__", probe.loader_pass)
    patch(megengine, "save", probe.saving)
    patch(megengine, "load", probe.loading)
    patch(Module, "load_state_dict", probe.restoring)
    if hasattr(megengine, "amp"):
        patch(megengine.amp.GradScaler, "backward", probe.scaled_backward)
    session.patcher.follow(probe.forked, probe.finish)
    if session.settings.seed is not None:
        megengine.random.seed(session.settings.seed)
        process.seed_generators(session.settings.seed)
    if session.settings.cpu_only:
        _keep_on_cpu(session.patcher)
    probe.listen(True)  # last, so that hooks of a half-done installation stay idle


def _keep_on_cpu(patcher: Patcher) -> None:
    """For `whynan compare`, in a script that names its accelerator outright."""
    set_default_device = megengine.set_default_device
    set_default_device("cpu0")
    internals.rebind(set_default_device, lambda device="xpux": set_default_device("cpu0"))
    patcher.wrap(megengine.Tensor, "to", lambda to: lambda tensor, device, **options: to(tensor, "cpu0", **options))


def _listed(tensors: Any) -> list[Any]:
    return [] if tensors is None else list(tensors) if isinstance(tensors, (list, tuple)) else [tensors]


class _Probe:
    """Each method that takes `original` returns its replacement. All are idle while the op hook is off."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.hook = internals.OpHook(self._observe, self._invert)
        self._inherited: list[Watch] = []
        self._begin()

    def _begin(self) -> None:
        self.tape = Tape()
        self.watch = Watch(self.session, self.tape, self.listen)

    def listen(self, on: bool) -> bool:
        return self.hook.switch(on and self.session.active)

    def _fail(self, error: Exception) -> None:
        self.session.fail(error)
        self.listen(False)
        self.tape.release()
        refusal, self.watch.refusal = self.watch.refusal, None
        if refusal is not None:
            refusal.run_kernel()

    def _invert(self, op: Any, matrices: Any) -> Any:
        is_refused = self._guarded(refusals.is_refused, matrices)
        outputs = self._unobserved(lambda: [matrices * math.nan] if is_refused else internals.apply(op, matrices))
        self._observe(op, [matrices], outputs)
        if is_refused:
            self._guarded(self.watch.inverse_refused, matrices, outputs[0])
        return outputs

    def _observe(self, op: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._guarded(self.tape.record, op, inputs, outputs)

    def _guarded(self, check: Function, *args: Any) -> Any:
        if not self.hook.is_on:
            return None
        self.hook.switch(False)
        try:
            return check(*args)
        except internals.KERNEL_ERRORS:
            # The script's own, which only surfaced here. It is raised once, so swallowing it would hide it.
            raise
        except refusals.KernelError as error:
            raise error.__cause__ or error from None
        except Exception as error:
            self._fail(error)
            return None
        finally:
            self.listen(True)

    def _unobserved(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        was_on = self.listen(False)
        try:
            return original(*args, **kwargs)
        finally:
            self.listen(was_on)

    def loader_pass(self, original: Function) -> Function:
        def begin(loader: Any) -> Any:
            sampler = loader.sampler
            if self.session.active and isinstance(sampler, MapSampler):
                loader.sampler = LoaderPass(loader, self._stop_watching, self._fail)
            try:
                return original(loader)
            finally:
                loader.sampler = sampler

        return begin

    def _stop_watching(self) -> None:
        self.session.active = False
        self.listen(False)

    def recording(self, original: Function) -> Function:
        def record(manager: Any) -> Any:
            self._guarded(self.watch.before_recording, manager)
            return original(manager)

        return record

    def releasing(self, original: Function) -> Function:
        def release(manager: Any) -> Any:
            result = original(manager)
            if self.watch.refusal is not None and not self.tape.is_recording:
                self._guarded(self.watch.explain_refusal)
            return result

        return release

    def attaching(self, original: Function) -> Function:
        def do_record(manager: Any, spec: Any) -> None:
            tensor = spec.tensor()
            number = None if tensor is None else self._guarded(internals.value_number, tensor)
            original(manager, spec)
            if number is not None:
                self._guarded(self.tape.attached, tensor, number)

        return do_record

    def backward(self, original: Function) -> Function:
        def backward(manager: Any, y: Any = None, dy: Any = None) -> Any:
            begun = None
            if all(isinstance(each, megengine.Tensor) for each in _listed(y)):
                begun = self._guarded(self.watch.before_backward, manager, _listed(y), _listed(dy))
            result = self._unobserved(original, manager, y, dy)
            if begun is not None:
                self._guarded(self.watch.after_backward, manager, begun)
            return result

        return backward

    def scaled_backward(self, original: Function) -> Function:
        def backward(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            self.watch.scaler = scaler
            try:
                return original(scaler, *args, **kwargs)
            finally:
                self.watch.scaler = None

        return backward

    def optimizer_step(self, original: Function) -> Function:
        def step(optimizer: Any) -> Any:
            update = self._guarded(self.watch.before_update, optimizer)
            result = self._unobserved(original, optimizer)
            if update is not None:
                self._guarded(self.watch.after_update, update)
            return result

        return step

    def module_call(self, original: Function) -> Function:
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            modules = self.tape.modules
            self._guarded(self.tape.enter_module, module)
            modules.append(module)
            try:
                return original(module, *args, **kwargs)
            finally:
                modules.pop()

        return call

    def function_call(self, original: Function) -> Function:
        def call(function: Any, *args: Any) -> Any:
            tape = self.tape
            unused = None if tape.is_in_function else self._guarded(tape.enter_function, function)
            if unused is None:
                return original(function, *args)
            try:
                result = original(function, *args)
            finally:
                tape.is_in_function = False
            self._guarded(tape.leave_function, unused, args, result)
            return result

        return call

    def detach(self, original: Function) -> Function:
        def detach(tensor: Any) -> Any:
            result = original(tensor)
            self._guarded(self.tape.detached, tensor, result)
            return result

        return detach

    def assignment(self, original: Function) -> Function:
        def reset(tensor: Any, other: Any) -> None:
            original(tensor, other)
            if self.hook.is_on and isinstance(other, megengine.Tensor):
                self._guarded(self.tape.renumbered, tensor, internals.value_number(other))

        return reset

    def naming(self, original: Function) -> Function:
        def set_name(tensor: Any, name: str) -> None:
            number = self._guarded(internals.value_number, tensor)
            original(tensor, name)
            if number is not None:
                self._guarded(self.tape.renumbered, tensor, number)

        return set_name

    def traced_call(self, original: Function) -> Function:
        """Reading a value, or applying an op, would become part of the trace."""

        def call(*args: Any, **kwargs: Any) -> Any:
            self._guarded(self.watch.note_trace)
            return self._unobserved(original, *args, **kwargs)

        return call

    def saving(self, original: Function) -> Function:
        def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == self.watch.thread:
                self._guarded(self.watch.settle)
            self._on_any_thread(self.watch.before_save, obj, f)
            return original(obj, f, *args, **kwargs)

        return save

    def loading(self, original: Function) -> Function:
        def load(f: Any, *args: Any, **kwargs: Any) -> Any:
            loaded = original(f, *args, **kwargs)
            if not isinstance(f, str):  # for a path, the original opens it and calls this again
                self._on_any_thread(self.watch.after_load, loaded, f)
            return loaded

        return load

    def restoring(self, original: Function) -> Function:
        def load_state_dict(*args: Any, **kwargs: Any) -> Any:
            is_trainer = threading.get_ident() == self.watch.thread
            if is_trainer:
                self._guarded(self.watch.catch_up)
            result = original(*args, **kwargs)
            if is_trainer:
                self._guarded(self.watch.models.measure)
            return result

        return load_state_dict

    def _on_any_thread(self, check: Function, *args: Any) -> None:
        """The op hook is the training thread's to switch."""
        if threading.get_ident() == self.watch.thread:
            self._guarded(check, *args)
        elif self.session.active:
            try:
                check(*args)
            except Exception as error:
                self.session.fail(error)

    def forked(self) -> None:
        # Freeing the parent's tensors would wait for a thread that the child does not have.
        self._inherited.append(self.watch)
        self.session.restart()
        self._begin()

    def finish(self) -> None:
        self.session.stopping.begin_ending()
        with contextlib.suppress(*internals.KERNEL_ERRORS):
            self._guarded(self.watch.finish)
        self.session.finish()
        self.listen(False)
        self.tape.release()
