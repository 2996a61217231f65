"""What the script saves and loads."""

from __future__ import annotations

import contextlib
import os
import weakref
from functools import partial
from typing import Any

from ...core.session import Session
from ...core.stop.old_checkpoints import path_of
from ...oplist.stop.models import Model, Models
from ..base import internals
from . import training_state


class Checkpoints:
    """A `root` is a model, a module or a `tf.train.Checkpoint`."""

    def __init__(self, session: Session, models: Models) -> None:
        self._session, self._models = session, models

    def before_save(self, root: Any, target: Any) -> bool:
        """Whether its weights are finite. May raise the stop."""
        if not self._models.are_suspect:
            return True
        self._models.measure()
        is_finite = training_state.are_finite(training_state.values_now(_weights_in(root)))
        if not is_finite:
            self._session.stopping.before_bad_save(_file_of(target))
        return is_finite

    def after_save(self, root: Any, target: Any, is_finite: bool) -> None:
        if is_finite and isinstance(root, internals.Trackable):
            self._models.checkpointed(partial(_holds, weakref.ref(root)), _file_of(target))
        elif not is_finite:
            self._session.stopping.old_checkpoints.note(_file_of(target), is_good=False)

    def after_load(self, root: Any, target: Any) -> None:
        """`set_weights` has a list for its `target`."""
        self._models.measure()
        if path_of(target) is not None and root is not None:
            self.after_save(root, target, training_state.are_finite(training_state.values_now(_weights_in(root))))


def _weights_in(root: Any) -> list[Any]:
    """Only the trainable ones: a metric that has seen a NaN is no reason to refuse a checkpoint."""
    with contextlib.suppress(ValueError, TypeError, NotImplementedError):  # the saver will say what is wrong
        variables = root.weights if hasattr(type(root), "set_weights") else internals.variables_under(root)
        return [handle for each in variables if each.trainable for handle in training_state.handles_of(each)]
    return []


def _holds(reference: weakref.ref[Any], model: Model) -> bool:
    """Asked at the model's first step, by when a deferred restore has made its variables."""
    root = reference()
    return root is not None and any(id(handle) in model.weights for handle in _weights_in(root))


def _file_of(target: Any) -> Any:
    """TensorFlow's own format is named by a prefix."""
    index = f"{os.fsdecode(target)}.index" if isinstance(target, (str, bytes, os.PathLike)) else None
    return index if index is not None and os.path.exists(index) else target
