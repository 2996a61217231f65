"""Call back when a module has been imported. Every watched Python loads this, so it imports nothing new."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable, Protocol

    class Patcher(Protocol):
        def on_leaving(self, undo: Callable[[], object]) -> None: ...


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
