"""Put a finding into the TensorBoard, W&B or MLflow run that the script has open. None is imported or started here."""

from __future__ import annotations

import gc
import random
import sys
from typing import Any

_MARK, _TEXT = "whynan/finding", "whynan/summary"
_WRITERS = ("torch.utils.tensorboard", "tensorboardX")


def log(text: str, step: int) -> list[str]:
    """Returns what went wrong."""
    troubles, state = [], random.getstate()
    for name, write in (("TensorBoard", _to_tensorboard), ("W&B", _to_wandb), ("MLflow", _to_mlflow)):
        try:
            write(text, step)
        except Exception as error:  # each library has its own
            troubles.append(f"The finding could not be logged to {name}: {type(error).__name__}.")
    random.setstate(state)  # their retries draw from it
    return troubles


def _to_tensorboard(text: str, step: int) -> None:
    kinds = tuple(sys.modules[name].SummaryWriter for name in _WRITERS if name in sys.modules)
    for writer in [each for each in gc.get_objects() if issubclass(type(each), kinds)] if kinds else ():
        if getattr(writer, "file_writer", None) is not None:  # a closed one would open a new file
            writer.add_scalar(_MARK, 1, step)
            writer.add_text(_TEXT, f"    {text}", step)  # indented, so that Markdown leaves it as it is
            writer.flush()


def _to_wandb(text: str, step: int) -> None:
    run: Any = getattr(sys.modules.get("wandb"), "run", None)
    if run is not None:
        # It joins the script's next row, since a row of its own would move the script's step.
        run.log({_MARK: 1, "whynan/update": step}, commit=False)
        run.summary[_TEXT] = text


def _to_mlflow(text: str, step: int) -> None:
    mlflow: Any = sys.modules.get("mlflow")
    if mlflow is not None and mlflow.active_run() is not None:
        mlflow.log_metric(_MARK, 1, step=step)
        mlflow.set_tag(_TEXT, text)
