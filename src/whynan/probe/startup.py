"""Wait until the user imports a framework, then start its adapter.

Every Python process under `whynan run` loads this file, so it imports nothing that Python has not loaded already.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable

    from .core.base.patcher import Patcher
    from .core.base.settings import Settings

ADAPTERS = ("torch", "tensorflow", "megengine", "jax")


def start(settings: Settings | None = None, patcher: Patcher | None = None) -> None:
    """By default, the settings are the launcher's, and the probe stays."""
    for framework in ADAPTERS:
        when_imported(framework, lambda name: _attach(name, settings, patcher), patcher)


def when_imported(module: str, callback: Callable[[str], None], patcher: Patcher | None) -> None:
    """Before the code that imports it can take any name from it."""
    if module in sys.modules:
        callback(module)
        return
    watcher = _ImportWatcher(module, callback)
    sys.meta_path.insert(0, watcher)
    if patcher is not None:
        patcher.on_leaving(watcher.give_up)


class _ImportWatcher:
    """Lets the usual finders find a module, and calls back once its import has finished."""

    def __init__(self, module: str, callback: Callable[[str], None]) -> None:
        self._module, self._callback = module, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._module:
            return None
        finders = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None and spec.loader is not None:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_and_attach(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._module and self in sys.meta_path:
                del loader.exec_module
                self.give_up()
                self._callback(self._module)

        loader.exec_module = execute_and_attach

    def give_up(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)


def _attach(framework: str, settings: Settings | None, patcher: Patcher | None) -> None:
    from importlib import import_module

    from .core.base.settings import Settings
    from .core.session import Session

    try:
        version = str(getattr(sys.modules[framework], "__version__", ""))
        session = Session(settings or Settings.from_environment(), framework, version, patcher)
    except Exception as error:
        sys.stderr.write(f"whynan: the probe could not start, so this process runs unwatched: {error!r}\n")
        return
    adapter = "torch1" if framework == "torch" and version.startswith(("0.", "1.")) else framework
    try:
        import_module(f".{adapter}.hooks", __package__).install(session)
    except Exception as error:
        session.fail(error)
