"""Work that the host needs a framework for. A job returns its result, or raises NotRun for the user."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any, Callable

from .core.base.errors import NotRun
from .core.capsule import archive


def perform(job: str, request: dict[str, Any], publish: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    return _burn(request, publish) if job == "burn" else _replay(request)


def _replay(request: dict[str, Any]) -> dict[str, Any]:
    try:
        manifest, arrays = archive.read(request["capsule"])
        adapter = _load(manifest["framework"], "capsule.run", request["imports"])
        return dict(adapter.replay(manifest, arrays, request["device"]))
    except archive.CapsuleError as error:
        raise NotRun(f"The capsule {error}.") from None


def _burn(request: dict[str, Any], publish: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    return dict(_load("torch", "burn.engine", request["imports"]).burn(request["devices"], request["seconds"], publish))


def _load(framework: str, part: str, plugins: list[str]) -> Any:
    _import(framework)
    if plugins:
        sys.path.append(os.getcwd())
    for plugin in plugins:
        _import(plugin)
    return _import(f"{__package__}.{framework}.{part}")


def _import(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise NotRun(f"{sys.executable} cannot import {module} ({type(error).__name__}: {error}).") from None
