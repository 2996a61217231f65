"""The last finite values of a training's variables, and the lines that load them into a new model."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from ...oplist.stop.array_state import ArrayState, Kept, Layout, instances_of, numbered, owners, script_names
from ...oplist.stop.models import Model, Tensors
from ..base import devices, internals
from ..base.internals import number_of
from ..record import measure
from ..record.training import components_of, name_of

_LOAD_WEIGHTS = 'for i, each in enumerate(weights): each.assign(rescued[f"weights/{i}"])'
_LOAD_SLOTS = 'for i, each in enumerate({variables}): each.assign(rescued.get(f"{part}/{{i}}", each))'


def values_now(handles: Sequence[Any]) -> list[Any]:
    return measure.values_of(handles, tuple(map(internals.dtype_held_by, handles)))


def read(variables: Tensors) -> list[tuple[Any, Any]]:
    """Each handle with its value. In older releases a handle can outlive its variable, and is then forgotten."""
    handles = list(variables.values())
    try:
        return list(zip(handles, values_now(handles)))
    except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
        gone = [handle for handle in handles if not _exists(handle)]
        if not gone:
            raise
    for handle in gone:
        del variables[id(handle)]
    return read(variables)


def _exists(handle: Any) -> bool:
    return bool(internals.run("VarIsInitializedOp", 1, [handle])[0])


def are_finite(values: Sequence[Any]) -> bool:
    return math.isfinite(measure.read([], [value for value in values if value.dtype.is_floating])[1])


def is_finite(model: Model) -> bool:
    return are_finite([value for _, value in read(model.weights)])


def handles_of(variable: Any) -> list[Any]:
    """None for a variable of Keras on another backend."""
    parts = [part for part in components_of(variable) if isinstance(part, tf.Variable)]
    return [part.handle for part in parts if internals.holds_numbers(getattr(part, "handle", None))]


class Variables(ArrayState):
    """Its keys are the numbers of the variables' handles."""

    def __init__(self, models: Sequence[Model], earlier: Mapping[int, Any]) -> None:
        """`earlier` has the values that stand for the present ones."""
        self._models = models
        pairs = [pair for model in models for held in (model.weights, model.companions) for pair in read(held)]
        weights = {key for model in models for key in model.weights}
        kept: dict[Hashable, Kept] = {}
        for handle, value in pairs:
            value = earlier.get(number_of(handle), value)
            put = partial(_assign, weakref.ref(handle))
            kept[number_of(handle)] = Kept(value, self.bytes_of(value), id(handle) in weights, put)
        super().__init__(kept, any(devices.name_of(each.device).startswith("cuda") for each, _ in pairs))

    def to_array(self, tensor: Any) -> Any:
        return tensor.numpy()

    def bytes_of(self, tensor: Any) -> int:
        return int(math.prod(tensor.shape) * tf.as_dtype(tensor.dtype).size)

    def put_back(self) -> bool:
        if not super().put_back():
            return False
        # Slots that the first update made, and corrupted.
        for handle, value in (pair for model in self._models for pair in read(model.companions)):
            if number_of(handle) not in self.kept and not are_finite([value]):
                _assign(weakref.ref(handle), np.zeros(value.shape))
        return True

    def layout(self) -> Layout:
        layout, names, objects = Layout(), script_names(), instances_of(internals.Trackable)
        weights = {key for key, each in self.kept.items() if each.is_weight}
        candidates = [each for each in objects if hasattr(type(each), "apply_gradients")]
        slots = {key for each in candidates for key in _keys(_slots_of(each))}
        # A trainer that holds the optimizer too has fewer variables when it is new.
        modules = [each for each in objects if _is_module(each) and slots.isdisjoint(_keys(_weights_of(each)))]
        # A model goes before a layer that has the same weights.
        modules.sort(key=lambda each: (not hasattr(type(each), "fit"), id(each) not in names))
        models = owners(weights, ((each, _keys(_weights_of(each))) for each in modules))
        models.sort(key=lambda each: min(_keys(_weights_of(each))))
        calls = [names.get(id(each), numbered("model", at)) for at, each in enumerate(models)]
        variables = [variable for each in models for variable in _weights_of(each)]
        parts = [f"*{call}.{_weights_attribute(each)}" for call, each in zip(calls, models)]
        loose = _loose_variables(objects, weights - set(_keys(variables)))
        is_named = all(id(each) in names for each in loose)
        parts += [names[id(each)] for each in loose] if is_named else ["*variables"]
        remark = "" if is_named else "  # the trained tf.Variables, in the order that they were made"
        layout.lines += [f"weights = [{', '.join(parts)}]{remark}", _LOAD_WEIGHTS]
        for at, variable in enumerate([*variables, *loose]):
            self._name(layout, f"weights/{at}", variable)

        known = {id(each.optimizer): f"{call}.optimizer" for call, each in zip(calls, models) if _is_compiled(each)}
        known = {**known, **names}
        candidates.sort(key=lambda each: id(each) not in known)
        optimizers = owners(set(self.kept) - weights, ((each, _keys(_slots_of(each))) for each in candidates))
        for at, optimizer in enumerate(sorted(optimizers, key=lambda each: min(_keys(_slots_of(each))))):
            part = numbered("optimizer", at)
            self._add_optimizer(layout, optimizer, part, known.get(id(optimizer), part), [*variables, *loose])
        return layout

    def _name(self, layout: Layout, name: str, variable: Any) -> None:
        keys = _keys([variable])
        layout.arrays[name] = next(iter(keys), None), variable
        for key in keys if name_of(variable).endswith("moving_variance") else ():
            if key in self.kept:
                self.kept[key].neutral = 1.0

    def _add_optimizer(self, layout: Layout, optimizer: Any, part: str, call: str, weights: list[Any]) -> None:
        """The rate is left out, since lowering it is a common cure. So is an optimizer whose own state is corrupted."""
        slots = {at: each for at, each in enumerate(_slots_of(optimizer)) if "learning_rate" not in name_of(each)}
        if not all(self.is_finite(key) for key in _keys(list(slots.values())) if key in self.kept):
            return
        if not all(key in self.kept for key in _keys([each for each in slots.values() if len(each.shape)])):
            return
        positions = {key: at for at, each in enumerate(weights) for key in _keys([each])}
        trained = [_keys([each])[0] for each in internals.trained_by(optimizer, weights)]
        if not all(key in positions for key in trained):
            return
        layout.arrays[f"{part}/trains"] = None, np.array([positions[key] for key in trained], "int64")
        for at, slot in slots.items():
            self._name(layout, f"{part}/{at}", slot)
        build, variables = internals.optimizer_templates(optimizer, call)
        layout.lines.append(f'{build}([weights[i] for i in rescued["{part}/trains"]])')
        layout.lines.append(_LOAD_SLOTS.format(variables=variables, part=part))


def _assign(reference: weakref.ref[Any], array: Any) -> None:
    handle = reference()
    if handle is not None and _exists(handle):
        measure.assign(handle, tf.constant(array.astype(internals.dtype_held_by(handle).as_numpy_dtype)))


def _keys(variables: Sequence[Any]) -> list[int]:
    return [number_of(handle) for variable in variables for handle in handles_of(variable)]


def _is_module(held: Any) -> bool:
    """A layer of Keras 3 is no `tf.Module`."""
    return isinstance(held, tf.Module) or hasattr(type(held), "compute_output_shape")


def _weights_attribute(module: Any) -> str:
    return "weights" if hasattr(type(module), "set_weights") else "variables"


def _weights_of(module: Any) -> list[Any]:
    with contextlib.suppress(ValueError, TypeError, AttributeError):  # it is not built, or its making failed
        return list(getattr(module, _weights_attribute(module)))
    return []


def _slots_of(optimizer: Any) -> list[Any]:
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        return list(optimizer.variables() if callable(optimizer.variables) else optimizer.variables)
    return []


def _is_compiled(model: Any) -> bool:
    return getattr(model, "optimizer", None) is not None


def _loose_variables(objects: Sequence[Any], keys: set[Hashable]) -> list[Any]:
    variables = [each for each in objects if keys and isinstance(each, tf.Variable)]
    names = script_names()
    variables.sort(key=lambda each: id(each) not in names)
    return sorted(owners(keys, ((each, _keys([each])) for each in variables)), key=lambda each: _keys([each]))
