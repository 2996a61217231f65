"""MegEngine's private API, and all that differs between its versions."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import megengine
import numpy as np
from megengine import Tensor
from megengine.core._imperative_rt import CompNode, core2
from megengine.core.autodiff.grad import Function
from megengine.core.ops import builtin

from ...core.base.locations import Locator

__all__ = ["Function"]

Observer = Callable[[Any, "Sequence[Any]", "Sequence[Any]"], None]
Inverter = Callable[[Any, Any], "Sequence[Any]"]

LOCATOR = Locator(os.path.dirname(megengine.__file__))
apply = core2.apply
MatrixInverse = builtin.MatrixInverse
# A kernel runs on another thread, and its error is raised by whichever call next waits for a result.
KERNEL_ERRORS = (core2.AsyncError,) if hasattr(core2, "AsyncError") else ()

_NUMBERS_ITS_VALUES = hasattr(Tensor, "value_id")
# From 1.9, C++ applies many ops itself. Only the trace hook sees them, and it needs `value_id` to tell their operands.
SEES_EVERY_OP = _NUMBERS_ITS_VALUES or tuple(map(int, re.findall(r"\d+", megengine.__version__)[:2])) < (1, 9)
_NUMBER = "_whynan_number"
_numbers = itertools.count()


def _own_number(tensor: Any) -> int:
    return int(vars(tensor).setdefault(_NUMBER, next(_numbers)))


# Names a tensor's present value. A value never changes: assignment gives the tensor another one.
value_number: Callable[[Any], int] = Tensor.value_id if _NUMBERS_ITS_VALUES else _own_number


def rebind(original: Any, replacement: Any) -> None:
    """MegEngine's modules import functions by name, so each has a reference of its own."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "megengine" and module is not None:
            for attribute in [key for key, value in vars(module).items() if value is original]:
                setattr(module, attribute, replacement)


class OpHook:
    """Shows each forward op to an observer while it is on. An inverse, which can abort, is left to `invert`."""

    def __init__(self, observer: Observer, invert: Inverter) -> None:
        self.is_on = False
        self._observer, self._invert = observer, invert
        self._is_lent = False
        if _NUMBERS_ITS_VALUES:
            self._share_trace_hook()
        else:
            self._wrap_apply()

    def switch(self, on: bool) -> bool:
        """Returns the earlier state."""
        was_on, self.is_on = self.is_on, on
        if _NUMBERS_ITS_VALUES:
            (self._enable if on or self._is_lent else self._disable)()
        return was_on

    def _share_trace_hook(self) -> None:
        """A process has one hook, fixed at its first use, and `traced_module` needs it too."""
        from megengine.traced_module.expr import Apply

        def hook(op: Any, *inputs: Any) -> Any:
            if self._is_lent:
                return Apply.apply_module_trace_hook(op, *inputs)
            if type(op) is MatrixInverse:
                return self._invert(op, *inputs)
            outputs = apply(op, *inputs)
            self._observer(op, inputs, outputs)
            return outputs

        def lend(is_lent: bool) -> None:
            self._is_lent = is_lent
            self.switch(self.is_on)

        self._enable, self._disable = core2.set_module_tracing, core2.unset_module_tracing
        core2.set_module_trace_hook(hook)
        rebind(self._enable, lambda: lend(True))
        rebind(self._disable, lambda: lend(False))
        rebind(core2.is_tracing_module, lambda: self._is_lent)

    def _wrap_apply(self) -> None:
        original_apply, original_reset = apply, Tensor._reset

        def observed_apply(op: Any, *inputs: Any) -> Any:
            if self.is_on and type(op) is MatrixInverse and isinstance(inputs[0], Tensor):
                return self._invert(op, *inputs)
            outputs = original_apply(op, *inputs)
            if self.is_on and all(isinstance(each, Tensor) for each in inputs):
                self._observer(op, inputs, outputs)
            return outputs

        def reset(tensor: Any, other: Any) -> None:
            original_reset(tensor, other)
            vars(tensor)[_NUMBER] = _own_number(other) if isinstance(other, Tensor) else next(_numbers)

        rebind(original_apply, observed_apply)
        Tensor._reset = reset


def wait_for_kernels() -> None:
    getattr(core2, "full_sync", core2.sync)()


def snapshot(tensor: Any) -> Any:
    """Keeps the present value alive, without copying it."""
    return Tensor(tensor)


def overwrite(tensor: Any, value: Any) -> None:
    tensor._reset(value)


def to_array(tensor: Any) -> Any:
    return np.array(tensor.numpy())


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor._tuple_shape)


def needs_gradient(tensor: Any) -> bool:
    # `is_grad_attached` crashes on a tensor that is not.
    return _NUMBERS_ITS_VALUES and core2.get_grad_key([tensor]) is not None


def is_recording(manager: Any) -> bool:
    return bool(manager._recording)


def attached_to(manager: Any) -> list[Any]:
    return [tensor for tensor in (spec.tensor() for spec in manager._attach_specs.values()) if tensor is not None]


def device_name(device: Any) -> str:
    """The first CPU device is the reference, "cpu"."""
    # 1.3 shows the physical name only in the repr: "gpu0:0" from "xpux:0".
    name = repr(device).split('"')[1].partition(":")[0]
    if name.startswith("gpu"):
        return f"cuda:{name[3:]}"
    return "cpu" if name == "cpu0" or name.startswith("multithread") else name


def comp_node(name: str) -> Any:
    return CompNode("cpu0" if name == "cpu" else name.replace("cuda:", "gpu"))


def is_autocasting() -> bool:
    return hasattr(core2, "_get_amp_dtype_autocast") and bool(core2._get_amp_dtype_autocast())


@contextlib.contextmanager
def autocasting(enabled: bool) -> Iterator[None]:
    """`amp.autocast(enabled=False)` does not switch off an enclosing one."""
    if enabled == is_autocasting():
        yield
        return
    megengine.amp.enabled = enabled
    try:
        yield
    finally:
        megengine.amp.enabled = not enabled


def make_op(type_name: str, settings: dict[str, Any]) -> Any:
    return getattr(builtin, type_name)(**settings)


def settings_of(op: Any) -> dict[str, Any]:
    """What `make_op` takes, with enumerations and dtypes by name."""
    if hasattr(op, "__getstate__"):
        state = dict(op.__getstate__())
    else:
        public = {name: getattr(op, name) for name in dir(op) if name.islower() and not name.startswith("_")}
        state = {name: _member_name(value) for name, value in public.items() if not callable(value)}
        state.pop("scope", None)
    return {name: value.name if isinstance(value, np.dtype) else value for name, value in state.items()}


def _member_name(value: Any) -> Any:
    members = (name for name in dir(type(value)) if name.isupper())
    return next((name for name in members if getattr(type(value), name) == value), value)


def slots_of(optimizer: Any, weight: Any) -> dict[str, Any]:
    return dict(optimizer._state.get(weight, {}))


def state_of(module: Any, prefix: str = "") -> dict[str, Any]:
    """Like `state_dict`, but with the tensors themselves, which that reshapes for BatchNorm."""
    found: dict[str, Any] = {}
    kinds = Tensor, megengine.module.Module
    for name, held in module._flatten(recursive=False, with_key=True, predicate=lambda each: isinstance(each, kinds)):
        found.update({prefix + name: held} if isinstance(held, Tensor) else state_of(held, f"{prefix}{name}."))
    return found


def optimizer_shell(optimizer: Any, groups: list[dict[str, Any]], slots: dict[Any, Any] | None) -> Any:
    """The same rule for other weights. Without `slots`, its state is fresh."""
    shell = copy.copy(optimizer)
    vars(shell).update({name: copy.copy(held) for name, held in vars(shell).items() if isinstance(held, (list, dict))})
    shell.param_groups, shell._state = groups, slots or {}
    for group in groups if slots is None else ():
        shell._create_state(group)
    return shell


def run_updates(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        optimizer._updates(group)


def updates_in_place() -> bool:
    """Then an optimizer overwrites the old values, and a snapshot does not keep them."""
    return bool(int(os.getenv("MEGENGINE_INPLACE_UPDATE", "0")))


def is_where(function: Any) -> bool:
    """`F.where` calls a nameless `Function`, of a class that it makes once for each dtype and device."""
    cells = getattr(type(function).backward, "__closure__", None) or ()
    return type(function).__name__ == "SubgraphOp" and any(_is_list(cell.cell_contents, [None, 0, 1]) for cell in cells)


def _is_list(value: Any, expected: list[Any]) -> bool:
    return isinstance(value, list) and value == expected
