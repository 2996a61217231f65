"""What a framework's adapter offers. Each is a module `adapter.py`, which loads its parts on demand."""

from __future__ import annotations

from typing import Any, Callable, Protocol, runtime_checkable

from .session import Session


class Adapter(Protocol):
    def install(self, session: Session) -> None:
        """Patch the framework through `session.patcher`, and hand each step to a `Triage`."""


@runtime_checkable
class ReplaysCapsules(Protocol):
    def replay_capsule(self, manifest: dict[str, Any], arrays: dict[str, bytes], device: str | None) -> Any: ...


@runtime_checkable
class Burns(Protocol):
    def burn(self, devices: Any, seconds: float, publish: Callable[[dict[str, Any]], None]) -> Any: ...
