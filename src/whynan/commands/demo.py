import shutil
import sys
from pathlib import Path

import typer

from whynan.commands.run import DEFAULT_OUT, Out
from whynan.errors import UsageError
from whynan.probe.core.settings import FOUND_EXIT_STATUS

_SCRIPT = Path(__file__).parents[1] / "demo" / "train.py"
_HAS_TORCH = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"


def demo(out: Out = DEFAULT_OUT) -> None:
    """Diagnose a small bundled training that goes NaN. Needs PyTorch, and no network."""
    import subprocess
    import tempfile

    from whynan.launch.command import python_on_path
    from whynan.launch.watched import run_watched

    candidates = filter(None, (sys.executable, python_on_path()))
    python = next((each for each in candidates if subprocess.run([each, "-c", _HAS_TORCH]).returncode == 0), None)
    if python is None:
        raise UsageError("The demo needs PyTorch. Install it with `python -m pip install torch`, then try again.")
    # Among the installed packages, the script would count as a library's code and not as the user's.
    with tempfile.TemporaryDirectory() as folder:
        status = run_watched([python, str(shutil.copy(_SCRIPT, folder))], out)
    raise typer.Exit(0 if status == FOUND_EXIT_STATUS else status or 1)
