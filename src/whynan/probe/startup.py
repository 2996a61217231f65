"""Wait until the user imports a framework, then start its adapter.

Every Python process under `whynan run` loads this file, so it imports nothing that Python has not loaded already.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from .core.guest import Guest
    from .core.settings import Settings

ADAPTERS = ("torch", "tensorflow", "megengine", "jax")


def start(settings: Settings | None = None, guest: Guest | None = None) -> None:
    """By default, the settings are the launcher's, and the probe stays."""
    for framework in ADAPTERS:
        watcher = _ImportWatcher(framework, settings, guest)
        if framework in sys.modules:
            watcher.attach()
        else:
            sys.meta_path.insert(0, watcher)
            if guest is not None:
                guest.on_leaving(watcher.give_up)


class _ImportWatcher:
    """Lets the usual finders find a framework, and attaches once its import has finished."""

    def __init__(self, framework: str, settings: Settings | None, guest: Guest | None) -> None:
        self._framework, self._settings, self._guest = framework, settings, guest

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._framework:
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None and spec.loader is not None:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_and_attach(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._framework and self in sys.meta_path:
                del loader.exec_module
                self.give_up()
                self.attach()

        loader.exec_module = execute_and_attach

    def give_up(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def attach(self) -> None:
        from importlib import import_module

        from .core.session import Session
        from .core.settings import Settings

        framework = self._framework
        try:
            version = str(getattr(sys.modules[framework], "__version__", ""))
            session = Session(self._settings or Settings.from_environment(), framework, version, self._guest)
        except Exception as error:
            sys.stderr.write(f"whynan: the probe could not start, so this process runs unwatched: {error!r}\n")
            return
        adapter = "torch1" if framework == "torch" and version.startswith(("0.", "1.")) else framework
        try:
            import_module(f".{adapter}.hooks", __package__).install(session)
        except Exception as error:
            session.fail(error)
