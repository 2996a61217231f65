"""What the script calls its state, so that the rescue file's keys and the lines that load it use the same names."""

from __future__ import annotations

import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax

from ...core.base.locations import Where
from .layout import Arguments, Layout

_KERAS_LISTS = ("model.trainable_variables", "model.non_trainable_variables", "model.optimizer.variables")
# Inside a function, importing a name that the script already uses would make it a local one.
_KERAS_LINES = """\
import numpy as _np
saved = _np.load({path!r})
model.optimizer.built or model.optimizer.build(model.trainable_variables)
for at, variable in enumerate(model.trainable_variables): variable.assign(saved[f"model.trainable_variables[{{at}}]"])
for at, variable in enumerate(model.non_trainable_variables): \
variable.assign(saved[f"model.non_trainable_variables[{{at}}]"])
for at, variable in enumerate(model.optimizer.variables): variable.assign(saved[f"model.optimizer.variables[{{at}}]"])
"""
_TREE_LINES = """\
import jax as _jax, numpy as _np
saved = dict(_np.load({path!r}))
take = lambda key, old: {array} if key in saved else old
rescued = lambda name, tree: \
_jax.tree_util.tree_map_with_path(lambda at, old: take(name + _jax.tree_util.keystr(at), old), tree)
{assignments}
assert not saved, f"not loaded: {{list(saved)}}"
"""
_ARRAY = "_jax.numpy.asarray(saved.pop(key), _jax.numpy.result_type(old))"
_SHARDED_ARRAY = (
    "_jax.device_put(saved.pop(key).astype(_jax.numpy.result_type(old)), "
    'old.sharding if getattr(old, "committed", False) else None)'
)
_UNNAMED = "argument_"


class Variables:
    """Whole variables are taken, so that an optimizer's step count comes with its slots."""

    def __init__(self, arguments: Arguments, layout: Layout, where: Where, is_keras: bool) -> None:
        # By the position of an argument's array.
        self.keys: dict[int, str] = {}
        self._names: list[str] = []
        self._is_sharded = any(len(each.sharding.device_set) > 1 for each in arguments.on_devices)
        args, kwargs = arguments.whole()
        self._is_keras = is_keras and bool(args) and isinstance(args[0], tuple) and len(args[0]) > len(_KERAS_LISTS)
        named = list(zip(_KERAS_LISTS, args[0])) if self._is_keras else list(_named_in_call(where))
        unnamed = [(f"{_UNNAMED}{name}", value) for name, value in (*enumerate(args), *kwargs.items())]
        places: dict[int, list[int]] = {}
        for at, array in enumerate(arguments.arrays):
            if not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
                places.setdefault(id(array), []).append(at)
        state = {*layout.weights, *layout.successors.values()}
        for name, value in named if self._is_keras else (*named, *unnamed):
            keys = {}
            for path, leaf in jax.tree_util.tree_flatten_with_path(value)[0]:
                # At first, one array may be both a weight and its average.
                free = (at for at in places.get(id(leaf), ()) if at not in self.keys and at not in keys)
                if (place := next(free, None)) is not None:
                    keys[place] = name + jax.tree_util.keystr(path)
            if name not in self._names and (self._is_keras or not state.isdisjoint(keys)):
                self.keys.update(keys)
                self._names.append(name)

    def load_lines(self, path: str) -> list[str]:
        if self._is_keras:
            return _KERAS_LINES.format(path=path).splitlines()
        remark = "  # put the variable that is passed as this argument"
        assignments = (f'{n} = rescued("{n}", {n}){remark * n.startswith(_UNNAMED)}' for n in self._names)
        array = _SHARDED_ARRAY if self._is_sharded else _ARRAY
        return _TREE_LINES.format(path=path, array=array, assignments="\n".join(assignments)).splitlines()


def _named_in_call(where: Where) -> Iterator[tuple[str, Any]]:
    frame: FrameType | None = sys._getframe()
    site = where.site
    while frame is not None and (frame.f_code, frame.f_lasti) != (where.user or where.inner):
        frame = frame.f_back
    if frame is None or site is None:
        return
    first, last = site.span[:2] if site.span else (site.line, site.line + 2)
    source = "".join(linecache.getline(site.file, line) for line in range(first, last + 1))
    space = {**frame.f_globals, **_locals_of(frame)}
    for dotted in re.findall(r"(?<![\w.])[^\W\d][\w.]*", source.partition("(")[2]):
        name, *attributes = dotted.split(".")
        value = space.get(name)
        # `state.params` is a field of a tree, which cannot be assigned. `self.params` can.
        while attributes and jax.tree_util.all_leaves([value]):
            name, value = f"{name}.{attributes[0]}", inspect.getattr_static(value, attributes.pop(0), None)
        yield name, value


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 the frame keeps the copy that it hands out, and with it the first weights."""
    shown = frame.f_locals
    names = dict(shown)
    is_shared_with_script = sys.getrefcount(shown) > 3
    if type(shown) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and not is_shared_with_script:
        shown.clear()
    return names
