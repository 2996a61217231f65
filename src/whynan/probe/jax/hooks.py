"""Every place where the probe enters JAX. Each hook runs the original, whatever happens to the probe."""

from __future__ import annotations

import functools
import operator
import os
import sys
import threading
import types
from typing import Any, Callable

import jax

from ..core import process
from ..core.session import Session
from . import internals
from .layout import Arguments, Layout
from .step import Call
from .watch import Watch

Function = Callable[..., Any]
_MOST_SIGNATURES = 256
_CHANGES_FILES = ("os.rename", "os.remove", "os.mkdir", "shutil.rmtree")


def install(session: Session) -> None:
    probe = _Probe(session)
    session.guest.wrap(jax, "jit", probe.compiler)
    session.guest.wrap(jax, "pmap", probe.compiler)
    session.guest.follow(probe.forked, probe.finish)
    if not session.guest.is_temporary:
        sys.addaudithook(probe.before_files_change)
    if session.settings.seed is not None:
        process.seed_generators(session.settings.seed)
    if session.settings.cpu_only:
        jax.config.update("jax_platforms", "cpu")


class _Probe:
    def __init__(self, session: Session) -> None:
        self.session, self.watch = session, Watch(session)
        self._lock = threading.RLock()
        self._is_busy = False

    def guarded(self, check: Function, *args: Any) -> Any:
        with self._lock:
            if not self.session.active or self._is_busy:
                return None
            self._is_busy = True
            try:
                return check(*args)
            except jax.errors.JaxRuntimeError:  # the step's own, which the script meets when it reads a result
                return None
            except Exception as error:
                self.session.fail(error)
                return None
            finally:
                self._is_busy = False

    def compiler(self, original: Function) -> Function:
        def compile_and_wrap(*args: Any, **options: Any) -> Any:
            if not args:  # `@jax.jit(static_argnums=...)`
                return functools.partial(compile_and_wrap, **options) if "fun" not in options else original(**options)
            compiled = original(*args, **options)
            if self._is_busy or not self.session.active:
                return compiled
            keeping = {name: value for name, value in options.items() if not name.startswith("donate_")}
            return _Watched(self, compiled, compiled if keeping == options else original(*args, **keeping))

        return compile_and_wrap

    def before_files_change(self, event: str, details: tuple[Any, ...]) -> None:
        """A step is read late, but before the script can write its weights over a checkpoint."""
        if self.watch.waiting_thread is None or self.watch.waiting_thread != threading.get_ident():
            return
        if event in _CHANGES_FILES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)):
            self.guarded(self.watch.settle)

    def forked(self) -> None:
        self._lock = threading.RLock()
        self.session.restart()
        self.watch = Watch(self.session)

    def finish(self) -> None:
        self.guarded(self.watch.finish)
        self.session.finish()
        self.watch = Watch(self.session)  # lets go of every array


class _Watched:
    """Stands for a compiled function. Only its calls from outside any trace are looked at."""

    def __init__(self, probe: _Probe, compiled: Any, keeping_arguments: Any) -> None:
        functools.update_wrapper(self, compiled, updated=())
        self.__wrapped__ = getattr(compiled, "__wrapped__", compiled)
        self._whynan = probe, compiled, keeping_arguments
        self._layouts: dict[Any, Layout | None] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        probe, compiled, keeping_arguments = self._whynan
        call = probe.guarded(self._begin, args, kwargs) if internals.is_outside_any_trace() else None
        if call is None:
            return compiled(*args, **kwargs)
        probe.guarded(probe.watch.settle)
        try:
            call.result = keeping_arguments(*args, **kwargs)
        except FloatingPointError:  # from jax_debug_nans
            with jax.debug_nans(False):
                call.result = keeping_arguments(*args, **kwargs)
            probe.guarded(probe.watch.step_dispatched, call, True)
            raise
        # Keras saves through HDF5, whose writes Python does not see.
        at_once = probe.session.guest.is_temporary or str(self.__module__).startswith("keras")
        probe.guarded(probe.watch.step_dispatched, call, at_once)
        return call.result

    def _begin(self, args: Any, kwargs: Any) -> Call | None:
        function = self._whynan[2]
        try:
            arguments = Arguments(args, kwargs)
            signature = arguments.signature
            traced = None if signature in self._layouts else arguments.trace(function)
        except Exception:  # the script's own mistake, which the real call will raise
            return None
        if traced is not None:
            if len(self._layouts) >= _MOST_SIGNATURES:
                self._layouts.clear()
            found = Layout(*traced, arguments)
            self._layouts[signature] = found if found.trains else None
        layout = self._layouts[signature]
        return Call(function, arguments, layout, internals.LOCATOR.locate(sys._getframe())) if layout else None

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_whynan")[1], name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickled and copied without the probe."""
        return operator.getitem, ((self._whynan[1],), 0)

    def __repr__(self) -> str:
        return repr(self._whynan[1])
