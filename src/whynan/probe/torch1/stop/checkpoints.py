"""Follow what the script saves and loads, so that weights that are not finite never replace a good checkpoint."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ...core.session import Session
from ...core.stop.old_checkpoints import path_of
from ...oplist.stop.models import Models, Tensors
from ..base import measure
from ..record.calls import tensors_in


class Checkpoints:
    def __init__(self, session: Session, models: Models) -> None:
        self._session, self._models = session, models
        # The last file read, until the next step.
        self.read_from: list[str | None] = []

    def file_read(self, source: Any) -> None:
        self.read_from = [path_of(source)]

    def module_loaded(self, module: nn.Module) -> None:
        loaded = Tensors()
        loaded.add(list(module.parameters()))
        if self.read_from:
            self._models.checkpointed(lambda model: any(key in loaded for key in model.weights), self.read_from[0])

    def before_save(self, content: Any, target: Any) -> bool:
        """Whether good weights are being saved. May raise the stop. A copy of a weight is known by its shape."""
        stopping = self._session.stopping
        self._models.measure()
        shapes = {weight.shape for model in self._models.current for weight in model.weights.values() if weight.dim()}
        saved = [tensor for tensor in _tensors_in(content) if tensor.shape in shapes]
        if saved and stopping.guards_saves and not measure.are_finite(saved):
            stopping.before_bad_save(target)
            return False
        if saved:
            stopping.checkpointed(target)
        return bool(saved)


def _tensors_in(content: Any) -> list[Tensor]:
    parts = content.values() if isinstance(content, dict) else content if isinstance(content, tuple) else [content]
    return [t for each in parts for t in (each.parameters() if isinstance(each, nn.Module) else tensors_in(each))]
