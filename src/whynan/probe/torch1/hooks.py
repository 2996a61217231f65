"""Every place where the probe enters PyTorch 1. Each hook runs the original, whatever happens to the probe."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.base import process
from ..core.base.errors import NotRun
from ..core.session import Session
from .base import internals
from .monitor import Watch
from .record.calls import Args, Function, FunctionApply, Kwargs, NativeFunction, WatchedMethod, overheard, tensors_in
from .record.tape import Tape
from .replay.replay import Replay

# TorchScript knows them by their addresses, which must not be used again.
_wrappers: list[NativeFunction] = []


def install(session: Session) -> None:
    probe, patcher = _Probe(session), session.patcher
    probe.overhear_kernels()
    patcher.wrap(nn.Module, "__call__", probe.module_call)
    patcher.wrap(torch.autograd, "backward", probe.backward)
    patcher.wrap(torch.optim.Optimizer, "_hook_for_profile", probe.optimizer_made)
    patcher.wrap(torch.optim.Optimizer, "zero_grad", probe.unrecorded)
    patcher.wrap(torch.cuda.amp.GradScaler, "scale", partial(probe.preceded_by, probe.loss_scaled))
    patcher.wrap(torch, "save", probe.save)
    patcher.wrap(torch, "load", partial(probe.preceded_by, probe.loading))
    patcher.wrap(nn.Module, "load_state_dict", partial(probe.preceded_by, probe.loading_into))
    patcher.follow(probe.forked, probe.finish)
    if session.settings.seed is not None:
        torch.manual_seed(session.settings.seed)
        process.seed_generators(session.settings.seed)
    probe.tape.on = True  # last, so that hooks of a half-done installation stay idle


class _Probe:
    """Each method that takes `original` returns its replacement."""

    def __init__(self, session: Session) -> None:
        self.session, self.tape = session, Tape(session.fail, lambda *seen: self.watch.scalar_inspected(*seen))
        self.dispatcher = self.tape.dispatcher
        self.watch: Watch = Watch(session, self.tape)
        self._in_backward = False
        self._updating: set[int] = set()

    def _guarded(self, check: Function, *args: Any) -> Any:
        if not self.tape.on or not self.session.active or isinstance(self.dispatcher.listener, Replay):
            return None
        try:
            with self.dispatcher.lent_to(None):
                return None if internals.is_being_compiled() else check(*args)
        except Exception as error:
            self.tape.on = False
            self.session.fail(error)
            return None

    def _refuse_in_replay(self) -> None:
        if isinstance(self.dispatcher.listener, Replay):
            raise NotRun("the step trains inside a module's forward pass")

    def overhear_kernels(self) -> None:
        patcher, dispatcher, wrappers = self.session.patcher, self.dispatcher, {}
        for owner, name, native in list(internals.native_functions()):
            if native not in wrappers:
                wrappers[native] = NativeFunction(dispatcher, native)
                internals.introduce_to_compilers(wrappers[native], native)
            patcher.replace(owner, name, wrappers[native])
        _wrappers.extend(wrappers.values())
        for name in internals.tensor_methods():
            patcher.wrap(Tensor, name, partial(overheard, dispatcher, name))
            method = getattr(Tensor, name)
            method.__module__, method.__qualname__ = "torch", f"Tensor.{name}"  # where pickle will look
        self._overhear_indexing()
        for name in ("data", "T"):
            field = getattr(Tensor, name)
            read, write = (
                overheard(dispatcher, name, field.__get__),
                overheard(dispatcher, f"set_{name}_", field.__set__),
            )
            patcher.replace(Tensor, name, property(read, write))
        patcher.wrap(torch.autograd, "grad", partial(overheard, dispatcher, "grad"))
        patcher.replace(torch.autograd.Function, "apply", FunctionApply(dispatcher, internals.function_apply()))

    def _overhear_indexing(self) -> None:
        def subclassed(kind: type[Tensor], /, **kwargs: Any) -> None:
            super(Tensor, kind).__init_subclass__(**kwargs)
            internals.keep_from_being_sequence(kind)

        internals.keep_from_being_sequence(Tensor)  # raises while nothing has changed, if it cannot be done
        self.session.patcher.wrap(Tensor, "__getitem__", partial(overheard, self.dispatcher, "__getitem__"))
        self.session.patcher.replace(Tensor, "__init_subclass__", classmethod(subclassed))
        internals.keep_from_being_sequence(Tensor)

    def module_call(self, original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            listener = self.dispatcher.listener
            return original(*args, **kwargs) if listener is None else listener.module(original, args, kwargs)

        return call

    def backward(self, original: Function) -> Function:
        def run_backward(
            tensors: Any,
            grad_tensors: Any = None,
            retain_graph: Any = None,
            create_graph: bool = False,
            *rest: Any,
            **kwargs: Any,
        ) -> Any:
            self._refuse_in_replay()
            run = partial(original, tensors, grad_tensors, retain_graph, create_graph, *rest, **kwargs)
            if self._in_backward:  # a checkpoint runs one of its own
                return run()
            self._guarded(self.watch.before_backward)
            roots = tensors_in(tensors)
            seeds = list(grad_tensors) if isinstance(grad_tensors, (tuple, list)) else [grad_tensors] * len(roots)
            check = partial(self._guarded, self.watch.after_backward, roots, seeds, retain_graph or create_graph)
            self._in_backward = True
            try:
                with self.dispatcher.lent_to(None):
                    run()
            except RuntimeError as error:
                if "nan values" in str(error):
                    check(True)
                raise
            finally:
                self._in_backward = False
            return check()

        return run_backward

    def optimizer_made(self, original: Function) -> Function:
        def hook(optimizer: Any) -> None:
            original(optimizer)
            self._guarded(self._adopt, optimizer)

        return hook

    def _adopt(self, optimizer: Any) -> None:
        self.watch.optimizers.add(optimizer)
        kind = type(optimizer)
        if not isinstance(kind.step, WatchedMethod):
            self.session.patcher.replace(kind, "step", WatchedMethod(kind.step, self.optimizer_step(kind.step)))

    def optimizer_step(self, original: Function) -> Function:
        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            self._refuse_in_replay()
            if id(optimizer) in self._updating:  # a subclass calls its parent's
                return original(optimizer, *args, **kwargs)
            closure, listener = args[0] if args else kwargs.get("closure"), self.dispatcher.listener

            def watched_closure() -> Any:
                with self.dispatcher.lent_to(listener):
                    loss = closure()  # type: ignore[misc]
                self._guarded(self.watch.before_update, optimizer)
                return loss

            if not callable(closure):
                self._guarded(self.watch.before_update, optimizer)
            elif args:
                args = (watched_closure, *args[1:])
            else:
                kwargs["closure"] = watched_closure
            self._updating.add(id(optimizer))
            try:
                with self.dispatcher.lent_to(None):
                    result = original(optimizer, *args, **kwargs)
            finally:
                self._updating.discard(id(optimizer))
            self._guarded(self.watch.after_update, optimizer)
            return result

        return step

    def unrecorded(self, original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self.dispatcher.lent_to(None):
                return original(*args, **kwargs)

        return call

    def preceded_by(self, check: Function, original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._guarded(check, args, kwargs)
            return original(*args, **kwargs)

        return call

    def save(self, original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            given = {**dict(zip(("obj", "f"), args)), **kwargs}
            self._guarded(self.watch.check_weights_updated_by_hand)
            if self._guarded(self.watch.checkpoints.before_save, given.get("obj"), given.get("f")):
                self._guarded(self.session.stopping.old_checkpoints.note, given.get("f"), True)
            return original(*args, **kwargs)

        return call

    def loss_scaled(self, args: Args, kwargs: Kwargs) -> None:
        self.watch.loss_scaled(*args, *kwargs.values())

    def loading(self, args: Args, kwargs: Kwargs) -> None:
        self.watch.checkpoints.file_read(args[0] if args else kwargs.get("f"))

    def loading_into(self, args: Args, _: Kwargs) -> None:
        self.watch.checkpoints.module_loaded(args[0])

    def forked(self) -> None:
        self.session.restart()
        self.watch.restart()

    def finish(self) -> None:
        self.session.stopping.begin_ending()
        self._guarded(self.watch.finish)
        self.tape.on = False
        self.session.finish()
