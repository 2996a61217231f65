"""Put a remedy in force for the rest of the run."""

from __future__ import annotations

import contextlib
import math
import sys
import weakref
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from ...core.base.errors import NotRun
from ...core.base.locations import site_of
from ...core.heal import remedy as actions
from ...core.heal.remedy import Remedy
from ...core.session import Session
from ...core.trace.graph import Op, Value
from ..base import active_remedies, compat, devices, internals
from ..base.active_remedies import Unconvertible
from ..diagnose.experiments import kernels
from ..replay import intercept
from ..replay.casting import Casting, narrower_than
from ..replay.sandbox import World

_installed: set[Remedy] = set()
_switched = contextlib.ExitStack()
_pins: dict[tuple[str, str], _Pin] = {}


def install(remedy: Remedy) -> None:
    if remedy in _installed:
        return
    if remedy.action == actions.KERNEL:
        op = Op(0, str(remedy.op), "forward", [Value((), remedy.dtype or "")], remedy.kernel or "")
        op.device = remedy.device or "cpu"
        switch = kernels.switches_for(op).get(str(remedy.name))
        if switch is not None:  # else the script has made that switch itself
            _switched.enter_context(switch.apply())
    elif remedy.action == actions.CPU:
        key = str(remedy.kernel), str(remedy.device).partition(":")[0]
        _pins[key] = _pins.get(key) or _Pin(*key)
        _pins[key].shapes.add(remedy.shapes)
    elif remedy.action == actions.LIMIT_RATE:
        active_remedies.rate_limits[str(remedy.name), remedy.group or 0] = remedy.rate or math.inf
    elif remedy.action == actions.UNCOMPILED:
        active_remedies.uncompiled.update((remedy.name or "").split(", "))
    elif remedy.action == actions.WIDEN and (remedy.file or remedy.modules):
        active_remedies.widenings.append(_Widening(remedy))
    active_remedies.in_force = bool(active_remedies.uncompiled or active_remedies.widenings)
    _installed.add(remedy)


def withdraw(session: Session, refusal: Unconvertible) -> None:
    assert isinstance(refusal.casting, _Widening)
    remedy = refusal.casting.remedy
    active_remedies.widenings.remove(refusal.casting)
    active_remedies.in_force = bool(active_remedies.uncompiled or active_remedies.widenings)
    _installed.remove(remedy)
    text = f"A widening was withdrawn at step {session.steps}, and its forward call run again: {refusal}."
    session.note(remedy.summary, text)


class _Pin:
    """Takes the place of a device's kernel, so it serves backward passes and other threads too, with no mode."""

    def __init__(self, kernel: str, device_type: str) -> None:
        # None stands for any.
        self.shapes: set[str | None] = set()
        try:
            namespace, name, overload = kernel.split(".")
            self._op = getattr(getattr(getattr(torch.ops, namespace), name), overload)
            self._original, self._library = compat.replace_kernel(self._op, device_type, self._run)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise NotRun(f"{kernel} cannot be moved off {device_type} ({str(error).splitlines()[0][:100]})") from None

    def _run(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        inputs: list[Tensor] = intercept.tensors_of((args, kwargs))
        is_chosen = None in self.shapes or actions.shapes_of(tensor.shape for tensor in inputs) in self.shapes
        if is_chosen or self._original is None:
            with internals.no_function_modes():
                return kernels.on_cpu_and_back(self._op, args, kwargs)
        return self._original(keys, *args, **kwargs)


class _Widening(Casting):
    def __init__(self, remedy: Remedy) -> None:
        target = getattr(torch, str(remedy.dtype))
        super().__init__(target, narrower_than(target), everywhere=False)
        self.remedy = remedy
        self._positions: dict[tuple[int, int], tuple[Any, bool]] = {}
        self._modules: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()

    def meet(self, root: nn.Module | None) -> None:
        pattern = self.remedy.modules
        if pattern and root is not None and root not in self._modules and next(root.parameters(), None) is not None:
            world = World(root.modules(), ())
            # A path begins with the model's own name only in a step that uses several.
            patterns = (pattern, pattern.partition(".")[2])
            for module in root.modules():
                self._modules[module] = any(fnmatchcase(world.path_of(module), each) for each in patterns)

    def _placed(self, tensor: Tensor) -> Tensor:
        """The remedy may have been found on another machine."""
        if self._target is torch.float64 and not devices.has_float64(tensor.device):
            raise Unconvertible(self, f"{tensor.device} has no float64")
        return tensor

    def _in_scope(self) -> bool:
        frame = sys._getframe()
        if self.remedy.modules:
            return any(self._modules.get(module) for module in internals.modules_running(frame, frozenset()))
        position = internals.LOCATOR.locate_inner(frame)
        if position is None:
            return False
        key = id(position[0]), position[1]
        if key not in self._positions:  # the code is kept so that its id stays its own
            self._positions[key] = position[0], self.remedy.covers(site_of(position))
        return self._positions[key][1]
