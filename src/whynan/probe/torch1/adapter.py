"""The way into this adapter. See the core's `Adapter`."""

from __future__ import annotations

from ..core.session import Session


def install(session: Session) -> None:
    from . import hooks

    hooks.install(session)
