"""The Python objects that a replay of the user's code can reach, and how to put them back as they were."""

from __future__ import annotations

import ast
import contextlib
import functools
import io
import itertools
import operator
import sys
import threading
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from ..base.locations import is_standard_module, is_users_file

_ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None), range, slice})
_CONTAINERS = (dict, list, set, deque, bytearray)
# An object that holds one of these is shared with another thread or process, whose work must not be undone.
_CONCURRENT = ("_thread", "threading", "queue", "_queue", "multiprocessing", "concurrent", "asyncio", "socket")
_MOST_OBJECTS = 500_000
_MOST_ARRAY_BYTES = 256 << 20
_ABSENT = object()


class ObjectState:
    """Found once, from `roots`. Libraries' objects are entered only if they are `models`, or of a model's package."""

    def __init__(
        self, roots: Iterable[Any], models: tuple[type, ...] = (), framework: str = "", enters_libraries: bool = False
    ) -> None:
        roots = list(roots)
        self._models, self._enters_libraries = models, enters_libraries
        self._packages = {_package_of(type(root)) for root in roots if issubclass(type(root), models)} - {framework}
        # Something was met that has a position which cannot be put back, such as an iterator or an open file.
        self.is_partial = False
        self._users: dict[str, bool] = {}
        self._seen: dict[int, Any] = {}
        self._shared: set[int] = set()
        self._containers: list[Any] = []
        self._arrays: list[Any] = []
        # Single places: globals, class attributes, slots and closure cells, as (owner, name).
        self._places: dict[tuple[int, str], tuple[Any, str]] = {}
        # What the script's other threads work on is theirs to change meanwhile.
        self._walk(_held_by_other_threads(), enters_models=False)
        self._seen = {key: each for key, each in self._seen.items() if not _is_code(each)}
        self._shared, self._containers, self._arrays, self._places = set(self._seen), [], [], {}
        self.is_partial = False
        self._walk(roots, enters_models=True)

    def _walk(self, unvisited: list[Any], enters_models: bool) -> None:
        while unvisited:
            value = unvisited.pop()
            kind = type(value)
            if kind in _ATOMS or (issubclass(kind, self._models) and not enters_models):
                continue
            if id(value) in self._seen:
                self.is_partial |= id(value) in self._shared and issubclass(kind, _CONTAINERS)
            elif len(self._seen) < _MOST_OBJECTS:
                self._seen[id(value)] = value
                unvisited += self._enter(value, kind)
            else:
                self.is_partial = True
                return

    def _enter(self, value: Any, kind: type) -> Iterator[Any]:
        if issubclass(kind, (*_CONTAINERS, tuple)):
            self._containers += [value] * (not issubclass(kind, tuple))
            members = _contents(value)
            yield from () if _ATOMS.issuperset(map(type, members)) else members
        if kind.__name__ == "ndarray" and _package_of(kind) == "numpy":
            self._arrays.append(value)
        elif kind is FunctionType:
            yield from self._read_by(value)
        elif kind is MethodType:
            yield from (value.__self__, value.__func__)
        elif kind is functools.partial:
            yield from (value.func, value.args, value.keywords)
        elif kind in (staticmethod, classmethod, property):
            yield value.fget if kind is property else value.__func__
        elif issubclass(kind, type):
            yield from self._attributes_of_class(value)
        elif self._may_enter(kind):
            yield from self._attributes_of(value, kind)
        elif _is_concurrent(kind) or (kind is not itertools.count and issubclass(kind, (Iterator, io.IOBase))):
            self.is_partial = True

    def _may_enter(self, kind: type) -> bool:
        is_known = issubclass(kind, self._models) or kind in (SimpleNamespace, Namespace)
        if self._enters_libraries and kind.__dictoffset__ and not is_standard_module(kind.__module__):
            return True
        return is_known or _package_of(kind) in self._packages or self._is_users(kind.__module__)

    def _is_users(self, module: str) -> bool:
        if module not in self._users:
            file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
            self._users[module] = module == "__main__" or (isinstance(file, str) and is_users_file(file))
        return self._users[module]

    def _attributes_of(self, value: Any, kind: type) -> Iterator[Any]:
        fields = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
        is_shared = _is_concurrent(kind) or any(_is_concurrent(type(each)) for each in list(fields.values()))
        if is_shared and not issubclass(kind, self._models):
            self.is_partial = True
            return
        yield from (fields, kind)
        for base in kind.__mro__:
            slots = vars(base).items() if "__slots__" in vars(base) else ()
            yield from (self._watch(value, name) for name, each in slots if type(each) is MemberDescriptorType)

    def _attributes_of_class(self, kind: type) -> Iterator[Any]:
        for base in kind.__mro__:
            if self._is_users(base.__module__):
                for name, value in list(vars(base).items()):
                    yield value if name.startswith("__") and _is_code(value) else self._watch(base, name)

    def _read_by(self, function: FunctionType) -> Iterator[Any]:
        if is_users_file(function.__code__.co_filename):
            yield from (self._watch(cell, "cell_contents") for cell in function.__closure__ or ())
            yield from (function.__defaults__, function.__kwdefaults__, vars(function))
            yield from self._globals_named(_names_in(function.__code__), function.__globals__)
        else:
            yield vars(function).get("__wrapped__")

    def _globals_named(self, names: set[str], space: dict[str, Any], depth: int = 2) -> Iterator[Any]:
        for name in names:
            value = self._watch(space, name)
            if type(value) is not ModuleType:
                yield value
            elif depth and self._is_users(value.__name__):
                yield from self._globals_named(names, vars(value), depth - 1)

    def _watch(self, owner: Any, name: str) -> Any:
        if name.startswith("__") and name.endswith("__"):
            return None
        self._places[id(owner), name] = owner, name
        value = _get(owner, name)
        return None if value is _ABSENT else value

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            containers = [(container, _contents(container)) for container in self._containers]
            places = [(owner, name, _get(owner, name)) for owner, name in self._places.values()]
            undo.callback(_refill, containers)
            undo.callback(_put_back, places)
            _lend_copies_of_counters(containers, places)
            room = _MOST_ARRAY_BYTES
            for array in sorted(self._arrays, key=operator.attrgetter("nbytes")):
                room -= array.nbytes
                _preserve_array(array, room >= 0, undo)
            yield


def _held_by_other_threads() -> list[Any]:
    held: list[Any] = []
    for thread, innermost in sys._current_frames().items():
        frame: Any = innermost if thread != threading.get_ident() else None
        while frame is not None and thread != threading.main_thread().ident:
            if is_users_file(frame.f_code.co_filename):
                held += frame.f_locals.values()
                held += [frame.f_globals.get(name) for name in frame.f_code.co_names]
            frame = frame.f_back
    return held


def _is_code(value: Any) -> bool:
    return issubclass(type(value), (type, FunctionType, MethodType, staticmethod, classmethod, property))


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_concurrent(kind: type) -> bool:
    return any(_package_of(base) in _CONCURRENT for base in kind.__mro__)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if type(inner) is CodeType))


def _get(owner: Any, name: str) -> Any:
    if type(owner) is dict or issubclass(type(owner), type):
        return (owner if type(owner) is dict else vars(owner)).get(name, _ABSENT)
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # an empty slot or cell
        return _ABSENT


def _set(owner: Any, name: str, value: Any) -> None:
    if type(owner) is dict:
        owner.pop(name, None) if value is _ABSENT else owner.update({name: value})
        return
    base: Any = type if issubclass(type(owner), type) else object
    base.__delattr__(owner, name) if value is _ABSENT else base.__setattr__(owner, name, value)


def _put_back(places: list[tuple[Any, str, Any]]) -> None:
    for owner, name, value in places:
        if _get(owner, name) is not value:
            _set(owner, name, value)


def _contents(container: Any) -> list[Any]:
    """Without running a subclass's own code. A dict gives its keys, then its values."""
    kind = type(container)
    if issubclass(kind, dict):
        return [*dict.keys(container), *dict.values(container)]
    base: Any = next(base for base in (*_CONTAINERS, tuple) if issubclass(kind, base))
    return list(base.__iter__(container))


def _refill(saved: list[tuple[Any, list[Any]]]) -> None:
    for container, contents in saved:
        now = _contents(container)
        if len(now) == len(contents) and all(map(operator.is_, now, contents)):
            continue
        # The first base that is Python's own: an OrderedDict keeps an order apart from its dict.
        base: Any = next(base for base in type(container).__mro__ if base.__module__ in ("builtins", "collections"))
        base.clear(container)
        if isinstance(container, dict):
            for key, value in zip(contents, contents[len(contents) // 2 :]):
                base.__setitem__(container, key, value)
        else:
            (base.update if isinstance(container, set) else base.extend)(container, contents)


def _lend_copies_of_counters(containers: list[tuple[Any, list[Any]]], places: list[tuple[Any, str, Any]]) -> None:
    """An `itertools.count` cannot be wound back."""
    holders = (container for container, contents in containers if itertools.count in map(type, contents))
    fields = [(each, name, value) for each in holders if type(each) is dict for name, value in each.items()]
    for owner, name, value in (*fields, *places):
        if type(value) is itertools.count:
            with contextlib.suppress(ValueError):
                _set(owner, name, itertools.count(*ast.literal_eval(f"[{repr(value)[len('count(') : -1]}]")))


def _preserve_array(array: Any, has_room: bool, undo: contextlib.ExitStack) -> None:
    if not array.flags.writeable:
        return
    if has_room:
        undo.callback(_restore_array, array, array.copy())
    elif array.flags.owndata:  # a write then ends the replay, and changes nothing
        undo.callback(array.setflags, write=True)
        array.setflags(write=False)


def _restore_array(array: Any, before: Any) -> None:
    if array.flags.writeable and array.shape == before.shape and array.tobytes() != before.tobytes():
        array[...] = before
