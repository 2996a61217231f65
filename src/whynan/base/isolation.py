"""Keep the training's PYTHONPATH, and the current folder, away from the command's own imports.

Only `sys.path` changes, so the training inherits the variable as it was. This runs before anything else is imported,
and so uses only modules that Python has loaded at start-up.
"""

import os
import site
import sys
from importlib.machinery import PathFinder

DEPENDENCIES = (
    "jinja2", "markdown_it", "matplotlib", "numpy", "packaging", "PIL", "psutil", "pynvml", "rich", "tensorboardX",
    "typer", "webencodings", "yaml",
)  # fmt: skip


def isolate() -> None:
    """The order becomes: the standard library, whynan's folder, site-packages, and packages installed on PYTHONPATH."""
    library = _real(os.path.dirname(os.__file__))
    standard = {library, _real(os.path.join(library, "lib-dynload")), _real(os.path.join(sys.base_prefix, "DLLs"))}
    # Python lists a folder once, so these would be lost if PYTHONPATH names them too.
    interpreters = {*standard, *map(_real, site.getsitepackages())}
    given = set(map(_real, ["", *os.environ.get("PYTHONPATH", "").split(os.pathsep)])) - interpreters
    home = _real(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))

    foreign = [entry for entry in sys.path if _real(entry) in given - {home}]
    own = [entry for entry in sys.path if entry not in foreign]
    # After `pip install --target`, the versions that whynan needs lie beside it.
    own.sort(key=lambda entry: (_real(entry) not in standard, _real(entry) not in given))
    # pip installs no dependency that an environment module provides. Where two folders hold one, the folder with more
    # of the others is the better guess.
    foreign.sort(key=lambda entry: sum(not PathFinder.find_spec(name, [entry]) for name in DEPENDENCIES))
    path = own + [entry for entry in foreign if _holds_installed_packages(entry)]
    if foreign and not all(PathFinder.find_spec(name, path) for name in DEPENDENCIES):
        path += [entry for entry in foreign if entry not in path]
    sys.path[:] = path
    _forget_modules_from(set(map(_real, foreign)))


def _real(path: str) -> str:
    try:
        return os.path.normcase(os.path.realpath(path))
    except OSError:  # the current folder is gone
        return path


def _holds_installed_packages(entry: str) -> bool:
    try:
        return entry.endswith(".egg") or any(name.endswith(".dist-info") for name in os.listdir(entry))
    except OSError:
        return False


def _forget_modules_from(folders: set[str]) -> None:
    """A sitecustomize may have imported the training's copy of a package already."""
    stale = set()
    for name, module in list(sys.modules.items()) if folders else ():
        file = getattr(module, "__file__", None)
        if "." in name or name == "__main__" or not isinstance(file, str):
            continue
        folder = os.path.dirname(os.path.dirname(file) if hasattr(module, "__path__") else file)
        if _real(folder) in folders and (spec := PathFinder.find_spec(name)) and spec.origin != file:
            stale.add(name)
    for name in [name for name in sys.modules if name.partition(".")[0] in stale]:
        del sys.modules[name]
