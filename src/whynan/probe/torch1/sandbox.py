"""Let a replay run the user's code, and leave the live run as it was."""

from __future__ import annotations

import contextlib
import copy
import io
import random
import sys
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from ..core.lab import NotRun
from . import internals
from .tape import RandomState


@contextlib.contextmanager
def sandbox(modules: list[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(RandomState().restore)
        undo.callback(torch.clear_autocast_cache)
        undo.callback(internals.set_autocast, internals.autocast_now())
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        for value in vars(sys.modules["__main__"]).values():
            _preserve_generator(value, undo)
        for module in modules:
            _preserve_module(module, undo)
        for kind, name in internals.collectives():  # the other ranks are not replaying
            undo.callback(setattr, kind, name, vars(kind)[name])
            setattr(kind, name, _refuse_collective)
        undo.enter_context(contextlib.redirect_stdout(io.StringIO()))
        undo.enter_context(contextlib.redirect_stderr(io.StringIO()))
        undo.enter_context(warnings.catch_warnings())
        undo.enter_context(torch.autograd.set_detect_anomaly(False))
        undo.enter_context(np.errstate(all="ignore"))
        yield


def _refuse_collective(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotRun("the step talks to other ranks")


def _preserve_module(module: nn.Module, undo: contextlib.ExitStack) -> None:
    fields = vars(module)
    for value in (fields, *fields.values()):
        if isinstance(value, (dict, list, deque)):
            undo.callback(_refill, value, list(value.items() if isinstance(value, dict) else value))
        _preserve_generator(value, undo)
    if isinstance(module, torch.jit.ScriptModule):  # its buffers live in C++
        for name, buffer in internals.buffers_of(module).items():
            undo.callback(setattr, module, name, buffer)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(dict(contents))
    else:
        container.extend(contents)


def _preserve_generator(value: Any, undo: contextlib.ExitStack) -> None:
    if type(value) in (torch.Generator, np.random.RandomState):
        undo.callback(value.set_state, value.get_state())
    elif type(value) is random.Random:
        undo.callback(value.setstate, value.getstate())
    elif type(value) is np.random.Generator:
        undo.callback(setattr, value.bit_generator, "state", copy.deepcopy(value.bit_generator.state))
