"""The way into this adapter. See the core's `Adapter`."""

from __future__ import annotations

import re

from ..core.session import Session


def install(session: Session) -> None:
    version = session.environment["version"]
    # Checked here, since the adapter's modules use newer API as they load.
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < (1, 9):
        raise RuntimeError(f"whynan needs PyTorch 1.9 or later, and this is {version}")
    from . import hooks

    hooks.install(session)
