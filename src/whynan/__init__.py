"""whynan explains why a training run went NaN.

Its public surface is the command line, report.json, `watch` and `NonFiniteError`.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from whynan.notebook import NonFiniteError, watch

__all__ = ["NonFiniteError", "__version__", "watch"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Loaded when asked for, so that the command starts quickly."""
    if name not in ("NonFiniteError", "watch", "load_ipython_extension"):
        raise AttributeError(f"module 'whynan' has no attribute {name!r}")
    from whynan import notebook

    return getattr(notebook, name)
