"""Work that the host needs a framework for. A job returns its result, or raises NotRun for the user."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any, Callable

from .adapters import adapter_for
from .core.adapter import Adapter, Burns, ReplaysCapsules
from .core.base.errors import NotRun
from .core.capsule import archive


def perform(job: str, request: dict[str, Any], publish: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    try:
        return _burn(request, publish) if job == "burn" else _replay(request)
    except (ImportError, AttributeError) as error:  # the framework is too old for the adapter
        raise NotRun(f"{sys.executable} cannot do that ({type(error).__name__}: {error}).") from None


def _replay(request: dict[str, Any]) -> dict[str, Any]:
    try:
        manifest, arrays = archive.read(request["capsule"])
        adapter = _load(manifest["framework"], request["imports"])
        assert isinstance(adapter, ReplaysCapsules)
        return dict(adapter.replay_capsule(manifest, arrays, request["device"]))
    except archive.CapsuleError as error:
        raise NotRun(f"The capsule {error}.") from None


def _burn(request: dict[str, Any], publish: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    adapter = _load("torch", request["imports"])
    assert isinstance(adapter, Burns)
    return dict(adapter.burn(request["devices"], request["seconds"], publish))


def _load(framework: str, plugins: list[str]) -> Adapter:
    _import(framework)
    if plugins:
        sys.path.append(os.getcwd())
    for plugin in plugins:
        _import(plugin)
    return adapter_for(framework)


def _import(module: str) -> None:
    try:
        importlib.import_module(module)
    except Exception as error:
        raise NotRun(f"{sys.executable} cannot import {module} ({type(error).__name__}: {error}).") from None
