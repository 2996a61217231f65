"""Wait until the user imports a framework, then start its adapter.

Every Python process under `whynan run` loads this file, so it imports nothing that Python has not loaded already.
"""

from __future__ import annotations

import sys

from .import_hooks import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .core.base.patcher import Patcher
    from .core.base.settings import Settings

ADAPTERS = ("torch", "tensorflow", "megengine", "jax")


def start(settings: Settings | None = None, patcher: Patcher | None = None) -> None:
    """By default, the settings are the launcher's, and the probe stays."""
    for framework in ADAPTERS:
        when_imported(framework, lambda name: _attach(name, settings, patcher), patcher)


def _attach(framework: str, settings: Settings | None, patcher: Patcher | None) -> None:
    try:
        from .adapters import adapter_for
        from .core.base.settings import Settings
        from .core.session import Session

        version = str(getattr(sys.modules[framework], "__version__", ""))
        session = Session(settings or Settings.from_environment(), framework, version, patcher)
    except Exception as error:
        sys.stderr.write(f"whynan: the probe could not start, so this process runs unwatched: {error!r}\n")
        return
    try:
        adapter_for(framework, version).install(session)
    except Exception as error:
        session.fail(error)
