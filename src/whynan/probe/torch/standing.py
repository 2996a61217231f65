"""The remedies that wrap the script's calls. Those that are a setting or a kernel need nothing here."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from . import internals
from .calls import COMPILED

in_force = False
widenings: list[Any] = []
uncompiled: set[str] = set()


@contextlib.contextmanager
def around(name: str, module: nn.Module | None = None) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if name.replace(COMPILED, "", 1) in uncompiled:
            undo.enter_context(internals.uncompiled())
        for widening in widenings:
            widening.meet(module)
            undo.enter_context(widening)
        yield


def call(func: Any, name: str, args: Any, kwargs: dict[str, Any], module: nn.Module | None = None) -> Any:
    with around(name, module):
        return func(*args, **kwargs)


internals.never_compile(call)
internals.never_compile(around.__wrapped__, nor_callees=True)  # type: ignore[attr-defined]
