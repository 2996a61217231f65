"""The way into this adapter. See the core's `Adapter`."""

from __future__ import annotations

from typing import Any, Callable

from ..core.session import Session


def install(session: Session) -> None:
    from . import hooks

    hooks.install(session)


def replay_capsule(manifest: dict[str, Any], arrays: dict[str, bytes], device: str | None) -> Any:
    from .capsule import run

    return run.replay(manifest, arrays, device)


def burn(devices: Any, seconds: float, publish: Callable[[dict[str, Any]], None]) -> Any:
    from .burn import engine

    return engine.burn(devices, seconds, publish)
