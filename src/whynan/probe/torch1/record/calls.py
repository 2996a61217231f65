"""Pass each call of a kernel or a module to whoever listens on this thread: the tape, or a replay."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import threading
from collections.abc import Iterator
from types import MethodType
from typing import Any, Callable, Dict, Protocol, Tuple

from torch import Tensor

Function = Callable[..., Any]
Args = Tuple[Any, ...]
Kwargs = Dict[str, Any]

_IN_PLACE_OPERATORS = frozenset(f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "mod"))
_RANDOM = ("rand", "dropout", "rrelu", "normal", "bernoulli", "multinomial", "poisson", "uniform", "exponential")
_LONGEST_MIXED_LIST = 64


class Listener(Protocol):
    def op(self, func: Function, name: str, args: Args, kwargs: Kwargs) -> Any: ...

    def module(self, func: Function, args: Args, kwargs: Kwargs) -> Any: ...


class CallDispatcher(threading.local):
    """Each thread starts with the same listener, and has none while the probe or an opaque call is at work."""

    def __init__(self, listener: Listener | None) -> None:
        self.listener = listener

    @contextlib.contextmanager
    def lent_to(self, listener: Listener | None) -> Iterator[None]:
        before, self.listener = self.listener, listener
        try:
            yield
        finally:
            self.listener = before


class NativeFunction:
    """Like the function that it stands for, it does not bind as a method, and it pickles and compares as that."""

    def __init__(self, dispatcher: CallDispatcher, native: Any, name: str = "") -> None:
        self._name = name or native.__name__
        self._dispatcher, self.__wrapped__, self.__name__ = dispatcher, native, native.__name__
        self.__qualname__, self.__doc__, self.__module__ = native.__qualname__, native.__doc__, native.__module__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        listener = self._dispatcher.listener
        if listener is None:
            return self.__wrapped__(*args, **kwargs)
        return listener.op(self.__wrapped__, self._name, args, kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> Any:
        reduced = self.__wrapped__.__reduce__()
        return reduced if isinstance(reduced, str) else (getattr, reduced[1])


class FunctionApply:
    """Stands for `autograd.Function.apply`, a native class method."""

    def __init__(self, dispatcher: CallDispatcher, native: Any) -> None:
        self._dispatcher, self._native = dispatcher, native

    def __get__(self, instance: Any, kind: type) -> NativeFunction:
        return NativeFunction(self._dispatcher, self._native.__get__(None, kind), kind.__name__)


class WatchedMethod:
    """For a class of the script's, which cloudpickle sends by value. It goes without the probe."""

    # Out of `__dict__`, which `functools.wraps` copies to a scheduler's wrapper.
    __slots__ = ("__dict__", "_original", "_watched")

    def __init__(self, original: Function, watched: Function) -> None:
        functools.update_wrapper(self, original)
        self._original, self._watched = original, watched

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._watched(*args, **kwargs)

    def __get__(self, instance: Any, kind: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        return operator.getitem, ((self._original,), 0)


def overheard(dispatcher: CallDispatcher, name: str, original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        listener = dispatcher.listener
        return original(*args, **kwargs) if listener is None else listener.op(original, name, args, kwargs)

    return call


def writes_in_place(name: str) -> bool:
    return (name[-1] == "_" and name[-2] != "_") or name == "__setitem__" or name in _IN_PLACE_OPERATORS


def is_random(name: str) -> bool:
    return any(part in name for part in _RANDOM) and "loss" not in name


def mapped(value: Any, change: Function, kinds: Any = Tensor) -> Any:
    """`value` with everything of these kinds changed, through tuples, lists and dicts."""
    if isinstance(value, kinds):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)([mapped(item, change, kinds) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(type(value), [mapped(item, change, kinds) for item in value])
    if isinstance(value, dict):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = mapped(item, change, kinds)
        return changed
    return value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, (tuple, list)) or (len(value) > _LONGEST_MIXED_LIST and not isinstance(value[0], Tensor)):
        return []
    return [tensor for item in value for tensor in tensors_in(item)]
