"""What the script saves and loads."""

from __future__ import annotations

import contextlib
import os
import weakref
from functools import partial
from typing import Any

from ...core.session import Session
from ...core.stop.old_checkpoints import path_of
from ...oplist.stop import saved_copies
from ...oplist.stop.models import Model, Models
from ..base import internals, kernels
from ..base.framework import FRAMEWORK
from ..record import training
from . import training_state


class Checkpoints:
    """A `root` is a model, a module or a `tf.train.Checkpoint`."""

    def __init__(self, session: Session, models: Models) -> None:
        self._session, self._models = session, models

    def before_save(self, root: Any, target: Any) -> bool:
        """Whether its weights are finite. May raise the stop."""
        if not self._models.are_suspect:
            return not saved_copies.are_wanted(self._session) or self._examine_copies(root)
        self._models.measure()
        is_finite = training_state.are_finite(training_state.values_now(_weights_in(root)))
        if not is_finite:
            self._session.stopping.before_bad_save(_file_of(target))
        return is_finite

    def _examine_copies(self, root: Any) -> bool:
        """Whether those that no step trains are finite."""
        models = self._models.current
        saved = [(each, handle) for each in _variables_in(root) for handle in training_state.handles_of(each)]
        others = [pair for pair in saved if not any(id(pair[1]) in model.weights for model in models)]
        values = training_state.values_now([handle for _, handle in others])
        if not models or training_state.are_finite(values) or not self._models.are_finite():
            return True
        shapes, telling = [tuple(value.shape) for value in values], set()
        for model in models:
            trained = (value.shape for _, value in training_state.read(model.weights))
            telling |= saved_copies.matrices_of_a_copy(shapes, trained)
        named = (
            (getattr(each, "path", None) or training.name_of(each), kernels.to_data(value))
            for (each, _), value in zip(others, values)
            if value.dtype.is_floating and (tuple(value.shape) in telling or (telling and each.trainable))
        )
        saved_copies.examine(self._session, FRAMEWORK, named, internals.LOCATOR.here().site)
        return saved_copies.are_wanted(self._session)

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
    return [handle for each in _variables_in(root) if each.trainable for handle in training_state.handles_of(each)]


def _variables_in(root: Any) -> list[Any]:
    if isinstance(root, internals.Trackable) or hasattr(type(root), "set_weights"):
        with contextlib.suppress(ValueError, TypeError, NotImplementedError):  # the saver will say what is wrong
            return list(root.weights if hasattr(type(root), "set_weights") else internals.variables_under(root))
    return []


def _holds(reference: weakref.ref[Any], model: Model) -> bool:
    """Asked at the model's first step, by when a deferred restore has made its variables."""
    root = reference()
    return root is not None and any(id(handle) in model.weights for handle in _weights_in(root))


def _file_of(target: Any) -> Any:
    """TensorFlow's own format is named by a prefix."""
    index = f"{os.fsdecode(target)}.index" if isinstance(target, (str, bytes, os.PathLike)) else None
    return index if index is not None and os.path.exists(index) else target
