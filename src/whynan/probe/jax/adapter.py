"""The way into this adapter. See the core's `Adapter`."""

from __future__ import annotations

from typing import Any

from ..core.session import Session


def install(session: Session) -> None:
    from . import hooks

    hooks.install(session)


def replay_capsule(manifest: dict[str, Any], arrays: dict[str, bytes], device: str | None) -> Any:
    from ..oplist.capsule import unpacking
    from .base.framework import FRAMEWORK

    return unpacking.replay(FRAMEWORK, manifest, arrays, device)
