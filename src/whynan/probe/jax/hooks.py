"""Every place where the probe enters JAX. Each hook runs the original, whatever happens to the probe."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import os
import sys
import threading
import types
from typing import Any, Callable

import jax

from ..core.base import process
from ..core.base.patcher import Patcher
from ..core.session import Session
from ..import_hooks import when_imported
from .base import internals
from .monitor import Watch
from .record.call import Call, Plan, is_deleted, may_be_copied
from .record.layout import Arguments, Layout
from .record.variables import Variables

Function = Callable[..., Any]
_MOST_SIGNATURES = 256
_CHANGES_FILES = ("os.rename", "os.remove", "os.mkdir", "shutil.rmtree")
# By module and name: the position and the keyword of the argument that says where. The others are what is saved.
_FILE, _DIRECTORY, _NOWHERE = (0, "file"), (1, "directory"), (sys.maxsize, "")
_SAVERS = {
    "pickle": {"dump": (1, "file"), "dumps": _NOWHERE},
    "numpy": {"save": _FILE, "savez": _FILE, "savez_compressed": _FILE},
    "jax.numpy": {"save": _FILE, "savez": _FILE},
    "flax.serialization": {"msgpack_serialize": _NOWHERE},
    "equinox": {"tree_serialise_leaves": (0, "path_or_file")},
    "orbax.checkpoint": {"Checkpointer.save": _DIRECTORY, "AsyncCheckpointer.save": _DIRECTORY},
    "keras.src.saving.saving_api": {"save_model": (1, "filepath"), "save_weights": (1, "filepath")},
}
_LOADERS = {
    "pickle": {"load": _FILE},
    "numpy": {"load": _FILE},
    "numpy.lib.npyio": {"NpzFile.__getitem__": _NOWHERE},
    "flax.serialization": {"msgpack_restore": _NOWHERE},
    "equinox": {"tree_deserialise_leaves": (0, "path_or_file")},
    "orbax.checkpoint": {"Checkpointer.restore": _DIRECTORY},
    "keras.src.saving.saving_api": {"load_model": (0, "filepath"), "load_weights": (1, "filepath")},
}


def install(session: Session) -> None:
    probe = _Probe(session)
    _wrap(session.patcher, jax, "jit", probe.compiler)
    _wrap(session.patcher, jax, "pmap", probe.compiler)
    for module in {**_SAVERS, **_LOADERS}:
        when_imported(module, probe.follow_files, session.patcher)
    session.patcher.follow(probe.forked, probe.finish)
    if not session.patcher.is_temporary:
        sys.addaudithook(probe.before_files_change)
    if session.settings.seed is not None:
        process.seed_generators(session.settings.seed)
    if session.settings.cpu_only:
        jax.config.update("jax_platforms", "cpu")


def _wrap(patcher: Patcher, owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
    """Only under its public name: JAX calls its own `jit` for every eager op. Both then pickle by their names."""
    original = getattr(owner, name)
    if not isinstance(owner, types.ModuleType):
        patcher.wrap(owner, name, wrap)
        return
    wrapper: Any = functools.wraps(original)(wrap(original))
    if isinstance(original, types.BuiltinFunctionType):
        wrapper = _Builtin(wrapper)
    wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    home = getattr(getattr(original, "__wrapped__", original), "__globals__", {}).get("__name__")
    if original.__module__ == owner.__name__ and getattr(sys.modules.get(home or ""), name, None) is original:
        patcher.on_leaving(lambda: setattr(original, "__module__", owner.__name__))
        original.__module__ = home
    setattr(owner, name, wrapper)
    patcher.on_leaving(lambda: setattr(owner, name, original))


class _Builtin:
    """Like the function that it stands for, it does not bind as a method."""

    __qualname__: str

    def __init__(self, function: Function) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__qualname__


class _Probe:
    def __init__(self, session: Session) -> None:
        self.session, self.watch = session, Watch(session)
        self._lock = threading.RLock()
        self._is_busy = False
        self._thread = threading.local()
        # Libraries that were still being imported when they imported JAX.
        self._unfollowed: set[str] = set()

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
            for module in list(self._unfollowed):
                self.follow_files(module)
            compiled = original(*args, **options)
            if self._is_busy or not self.session.active:
                return compiled
            keeping = {name: value for name, value in options.items() if not name.startswith("donate_")}
            return _Watched(self, compiled, compiled if keeping == options else original(*args, **keeping))

        return compile_and_wrap

    def follow_files(self, module: str) -> None:
        self._unfollowed.discard(module)
        spec = getattr(sys.modules.get(module), "__spec__", None)
        wanted = (*_SAVERS.get(module, ()), *_LOADERS.get(module, ()))
        is_ready = all(path.partition(".")[0] in vars(sys.modules.get(module, sys)) for path in wanted)
        if getattr(spec, "_initializing", False) and not is_ready:
            self._unfollowed.add(module)
            return
        for table, wrap in ((_SAVERS, self._saver), (_LOADERS, self._loader)):
            for path, place in table.get(module, {}).items():
                *owners, name = path.split(".")
                with contextlib.suppress(AttributeError):  # another release of the library
                    owner = functools.reduce(getattr, owners, sys.modules[module])
                    _wrap(self.session.patcher, owner, name, functools.partial(wrap, *place, bool(owners)))

    def _saver(self, position: int, keyword: str, is_method: bool, original: Function) -> Function:
        def save(*args: Any, **kwargs: Any) -> Any:
            if not self.watch.models.known or getattr(self._thread, "is_saving", False):  # one saver calls another
                return original(*args, **kwargs)
            target = args[position] if position < len(args) else kwargs.get(keyword)
            content = [each for each in (*args[is_method:], *kwargs.values()) if each is not target]
            target = self._file_being_written() if target is None else target
            self._thread.is_saving = True
            try:
                if self.guarded(lambda: self.watch.before_save(_opened(content), target)):
                    self.guarded(self.session.stopping.old_checkpoints.note, target, True)
                    self._thread.saves_good_weights = True
                return original(*args, **kwargs)
            finally:
                self._thread.is_saving = self._thread.saves_good_weights = False

        return save

    def _file_being_written(self) -> Any:
        """For `file.write(to_bytes(state))`: the one that this thread has emptied last, if it is still empty."""
        with contextlib.suppress(AttributeError, OSError, TypeError, ValueError):
            return None if os.path.getsize(self._thread.emptied) else self._thread.emptied
        return None

    def _loader(self, position: int, keyword: str, is_method: bool, original: Function) -> Function:
        def load(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            source = args[position] if position < len(args) else kwargs.get(keyword)
            content = [result] if result is not None else list(args[:1])
            # Not under the lock, which a diagnosis holds for long: a data loader's threads come here.
            if self.session.active and not self._is_busy:
                with contextlib.suppress(Exception):
                    self.watch.checkpoints.loaded(_opened(content), source)
            return result

        return load

    def before_files_change(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and details[2] & os.O_TRUNC:
            self._thread.emptied = details[0]
        watch = self.watch
        if watch.waiting_thread is None and not watch.is_wary:
            return
        # A copy of what they replace would be put back over them, and would count as a checkpoint in danger.
        if getattr(self._thread, "saves_good_weights", False):
            return
        is_change = event in _CHANGES_FILES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        if is_change and (watch.is_wary or watch.waiting_thread == threading.get_ident()):
            self.guarded(watch.before_files_change)

    def forked(self) -> None:
        self._lock, self._is_busy = threading.RLock(), False
        self.session.restart()
        self.watch = Watch(self.session)

    def finish(self) -> None:
        self.session.stopping.begin_ending()
        self.guarded(self.watch.finish)
        self.session.finish()
        self.watch = Watch(self.session)  # lets go of every array


def _opened(content: list[Any]) -> list[Any]:
    """A Keras model holds so many objects that a search would end before its weights."""
    model = getattr(sys.modules.get("keras.src.models.model"), "Model", ())
    return [[weight._value for weight in each.weights] if isinstance(each, model) else each for each in content]


class _Watched:
    """Stands for a compiled function. Only its calls from outside any trace are looked at."""

    def __init__(self, probe: _Probe, compiled: Any, keeping_arguments: Any) -> None:
        functools.update_wrapper(self, compiled, updated=())
        self.__wrapped__ = getattr(compiled, "__wrapped__", compiled)
        self._whynan = probe, compiled, keeping_arguments
        self._plans: dict[Any, Plan | None] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        probe, compiled, keeping_arguments = self._whynan
        if not internals.is_outside_any_trace():
            return compiled(*args, **kwargs)
        call = probe.guarded(self._begin, args, kwargs)
        model = call and probe.guarded(probe.watch.before_step, call)
        if model is None:
            if keeping_arguments is not compiled and probe.watch.waiting_thread == threading.get_ident():
                probe.guarded(probe.watch.before_donation)
            return compiled(*args, **kwargs)
        function = keeping_arguments if call.plan.donated is None else compiled
        try:
            result = call.result = function(*args, **kwargs)
        except FloatingPointError:  # from jax_debug_nans
            if not any(map(is_deleted, call.arguments.arrays)):
                with jax.debug_nans(False):
                    call.result = call.arguments.passed_to(keeping_arguments, call.arguments.arrays)
                probe.guarded(probe.watch.step_dispatched, call, model, True)
            raise
        # A callback of Keras may save through HDF5, whose writes Python does not see.
        probe.guarded(probe.watch.step_dispatched, call, model, probe.session.patcher.is_temporary or self._is_keras)
        return result if call.result is None else call.result

    @property
    def _is_keras(self) -> bool:
        return str(self.__module__).startswith("keras")

    def _begin(self, args: Any, kwargs: Any) -> Call | None:
        probe, compiled, keeping_arguments = self._whynan
        try:
            arguments = Arguments(args, kwargs)
            signature = arguments.signature
            is_known = signature in self._plans
            is_kept = is_known or may_be_copied(arguments, probe.session.healer is not None)
            traced = None if is_known else arguments.trace(keeping_arguments if is_kept else compiled)
        except Exception:  # the script's own mistake, which the real call will raise
            return None
        if any(map(is_deleted, arguments.arrays)) or (is_known and self._plans[signature] is None):
            return None
        where = internals.LOCATOR.locate(sys._getframe())
        if traced is not None:
            if len(self._plans) >= _MOST_SIGNATURES:
                self._plans.clear()
            self._plans[signature] = None
            if (layout := Layout(*traced, arguments)).trains:
                donated = None if is_kept else internals.donated_in(traced[0])
                variables = Variables(arguments, layout, where, self._is_keras)
                self._plans[signature] = Plan(layout, variables, donated, arguments.arrays)
        plan = self._plans[signature]
        return Call(keeping_arguments, arguments, plan, where) if plan else None

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_whynan")[1], name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickled without the probe. Where the original goes by its name, that name now leads here."""
        compiled, caller = self._whynan[1], sys._getframe(1).f_globals.get("__name__", "")
        home: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        is_found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), home) is self
        is_by_value = self.__module__ == "__main__" and ("cloudpickle" in caller or "dill" in caller)
        is_function = isinstance(compiled, types.FunctionType)
        if is_found and not is_by_value and (is_function or isinstance(compiled.__reduce_ex__(protocol), str)):
            return name
        return operator.getitem, ((compiled,), 0)

    def __copy__(self) -> _Watched:
        return self._copied(copy.copy)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Watched:
        return self._copied(lambda each: copy.deepcopy(each, memo))

    def _copied(self, copier: Function) -> _Watched:
        probe, compiled, keeping_arguments = self._whynan
        twin = copier(compiled)
        if twin is compiled:
            return self
        return _Watched(probe, twin, twin if keeping_arguments is compiled else copier(keeping_arguments))

    def __repr__(self) -> str:
        return repr(self._whynan[1])
