import shutil
from pathlib import Path

from whynan.base.errors import UsageError
from whynan.commands.run import DEFAULT_OUT, Out

_SCRIPT = Path(__file__).parents[1] / "demo" / "train.py"


def demo(out: Out = DEFAULT_OUT) -> None:
    """Diagnose and heal a small bundled training that goes NaN. Needs PyTorch, and no network."""
    import tempfile

    from whynan.launch.command import python_with
    from whynan.launch.signals import exit_as
    from whynan.run.watch import run_watched

    python = python_with("torch")
    if python is None:
        raise UsageError("The demo needs PyTorch. Install it with `python -m pip install torch`, then try again.")
    # Among the installed packages, the script would count as a library's code and not as the user's.
    with tempfile.TemporaryDirectory() as folder:
        status = run_watched([python, str(shutil.copy(_SCRIPT, folder))], out, heal=True)
    exit_as(status)
