"""whynan explains why a training run went NaN.

Its public surface is the command line, report.json, `watch` and `NonFiniteError`.
"""

# The command has not yet cleaned sys.path, so even `typing` could be a file of the user's.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from whynan.notebook import NonFiniteError, watch

__all__ = ["NonFiniteError", "__version__", "watch"]
__version__ = "0.1.0"


def __getattr__(name: str) -> "Any":
    """Loaded when asked for, so that the command starts quickly."""
    if name not in ("NonFiniteError", "watch", "load_ipython_extension"):
        raise AttributeError(f"module 'whynan' has no attribute {name!r}")
    from whynan import notebook

    return getattr(notebook, name)
