"""Let a replay run the user's code, and leave the live run as it was."""

from __future__ import annotations

import contextlib
import copy
import random
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from ...core.base.errors import NotRun
from ...core.replay.muting import muted
from ...core.replay.object_state import ObjectState
from ..base import internals
from ..record.tape import RandomState


@contextlib.contextmanager
def sandbox(modules: list[nn.Module], objects: ObjectState) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(RandomState().restore)
        undo.callback(torch.clear_autocast_cache)
        undo.callback(internals.set_autocast, internals.autocast_now())
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        for value in vars(sys.modules["__main__"]).values():
            _preserve_generator(value, undo)
        undo.enter_context(objects.preserved())
        for module in modules:
            _preserve_module(module, undo)
        for kind, name in internals.collectives():  # the other ranks are not replaying
            undo.callback(setattr, kind, name, vars(kind)[name])
            setattr(kind, name, _refuse_collective)
        undo.enter_context(muted())
        undo.enter_context(torch.autograd.set_detect_anomaly(False))
        undo.enter_context(np.errstate(all="ignore"))
        yield


def _refuse_collective(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotRun("the step talks to other ranks")


def _preserve_module(module: nn.Module, undo: contextlib.ExitStack) -> None:
    for value in vars(module).values():
        _preserve_generator(value, undo)
    if isinstance(module, torch.jit.ScriptModule):  # its buffers live in C++
        for name, buffer in internals.buffers_of(module).items():
            undo.callback(setattr, module, name, buffer)


def _preserve_generator(value: Any, undo: contextlib.ExitStack) -> None:
    if type(value) in (torch.Generator, np.random.RandomState):
        undo.callback(value.set_state, value.get_state())
    elif type(value) is random.Random:
        undo.callback(value.setstate, value.getstate())
    elif type(value) is np.random.Generator:
        undo.callback(setattr, value.bit_generator, "state", copy.deepcopy(value.bit_generator.state))
