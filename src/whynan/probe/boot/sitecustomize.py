"""Python imports this at start-up, because the launcher put its folder first on PYTHONPATH.

It has to parse on every Python, 2.7 included, so that it can step aside on an old one.
"""

import os
import sys

_PACKAGE = "_whynan_probe"


def _unpack_settings():
    # type: () -> None
    """On a node that got only PYTHONPATH and its like, and may not share the launcher's disk."""
    carried = os.environ.get("PYTHON_WHYNAN")
    if carried and "WHYNAN_RUN" not in os.environ and sys.version_info >= (3, 8):
        options, run_folder = os.fsdecode(bytes.fromhex(carried)).split("\n", 1)
        os.makedirs(run_folder, exist_ok=True)
        os.environ.update(WHYNAN_RUN=run_folder, WHYNAN_OPTIONS=options)


def _start_probe(boot_folder):
    # type: (str) -> None
    run_folder = os.environ.get("WHYNAN_RUN")
    if not run_folder or _PACKAGE in sys.modules:
        return
    supported = sys.version_info >= (3, 8)
    open(os.path.join(run_folder, "python.seen" if supported else "old-python.seen"), "a").close()
    if supported:
        package = type(sys)(_PACKAGE)
        package.__path__ = [os.path.dirname(boot_folder)]
        sys.modules[_PACKAGE] = package
        __import__(_PACKAGE + ".startup", fromlist=["start"]).start()


def _main():
    # type: () -> None
    boot_folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != boot_folder]
    try:
        _unpack_settings()
        _start_probe(boot_folder)
    except Exception as error:
        sys.stderr.write("whynan: the probe could not start, so this process runs unwatched: %r\n" % (error,))
    # Python runs only the first sitecustomize on the path, and the user's own is still due.
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_main()
