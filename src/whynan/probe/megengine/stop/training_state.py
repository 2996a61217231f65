"""The last finite weights, running statistics and optimizer state, and the lines that load them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from megengine import Tensor
from megengine.module import Module

from ...oplist.stop.array_state import ArrayState, Kept, Layout, instances_of, numbered, owners, script_names
from ...oplist.stop.models import Model
from ..base import internals
from ..replay.optimizers import weights_of

_LOAD_MODEL = '{call}.load_state_dict(lambda name, _: rescued["{part}/" + name])'
_LOAD_OPTIMIZER = (
    "state = {call}.state_dict()",
    'for i, slots in state["state"].items(): slots.update({{k: rescued[f"{part}/{{i}}/{{k}}"] for k in slots}})',
    "{call}.load_state_dict(state)",
)


class Parameters(ArrayState):
    """A weight's or a buffer's key is its id. A slot's is that of its weight, with the slot's name."""

    def __init__(self, models: Sequence[Model], optimizers: Sequence[Any], earlier: Mapping[Hashable, Any]) -> None:
        """`earlier` has the values that stand for the present ones."""
        weights = {key: each for model in models for key, each in model.weights.items()}
        buffers = {key: each for model in models for key, each in model.companions.items()}
        optimizers = [each for each in optimizers if any(id(weight) in weights for weight in weights_of(each))]
        self._optimizers = [weakref.ref(each) for each in optimizers]
        self._weights = [weakref.ref(each) for each in weights.values()]
        kept: dict[Hashable, Kept] = {}

        def keep(key: Hashable, tensor: Any, put: Any) -> None:
            value = earlier[key] if key in earlier else internals.snapshot(tensor)
            kept[key] = Kept(value, self.bytes_of(value), key in weights, put)

        for key, tensor in {**buffers, **weights}.items():
            keep(key, tensor, partial(_put, weakref.ref(tensor)))
        for optimizer in optimizers:
            for _, weight, name, slot in _slots(optimizer):
                keep((id(weight), name), slot, partial(_put_slot, weakref.ref(optimizer), weakref.ref(weight), name))
        super().__init__(kept, any(internals.device_name(each.device).startswith("cuda") for each in weights.values()))

    def to_array(self, tensor: Any) -> Any:
        return tensor.numpy()

    def bytes_of(self, tensor: Any) -> int:
        return int(math.prod(internals.shape_of(tensor)) * np.dtype(tensor.dtype).itemsize)

    def layout(self) -> Layout:
        layout, names = Layout(), script_names()
        loose = {id(weight): weight for weight in (each() for each in self._weights) if weight is not None}
        order = {key: at for at, key in enumerate(loose)}
        modules = sorted(instances_of(Module), key=lambda each: id(each) not in names)
        held = {id(each): internals.state_of(each) for each in modules}
        models = owners(loose, ((each, map(id, held[id(each)].values())) for each in modules))
        models.sort(key=lambda each: min(order.get(id(tensor), len(order)) for tensor in held[id(each)].values()))
        for at, module in enumerate(models):
            part = numbered("model", at)
            layout.lines.append(_LOAD_MODEL.format(call=names.get(id(module), part), part=part))
            for name, tensor in held[id(module)].items():
                layout.arrays[f"{part}/{name}"] = id(tensor), tensor
                loose.pop(id(tensor), None)
                if name.endswith("running_var") and id(tensor) in self.kept:
                    self.kept[id(tensor)].neutral = 1.0
        if loose:
            is_named = all(key in names for key in loose)
            listed = f"[{', '.join(names[key] for key in loose)}]" if is_named else "parameters"
            remark = "" if is_named else "  # those outside a module, in the order that they were attached"
            layout.lines.append(f'for i, each in enumerate({listed}): each[...] = rescued[f"parameters/{{i}}"]{remark}')
            layout.arrays.update({f"parameters/{at}": each for at, each in enumerate(loose.items())})
        for at, optimizer in enumerate(filter(None, (each() for each in self._optimizers))):
            part = numbered("optimizer", at)
            slots = {f"{part}/{i}/{name}": ((id(weight), name), slot) for i, weight, name, slot in _slots(optimizer)}
            # An optimizer whose own state is corrupted had better start afresh.
            if slots and all(self.is_finite(key) for key, _ in slots.values()):
                layout.arrays.update(slots)
                layout.lines += [
                    line.format(call=names.get(id(optimizer), part), part=part) for line in _LOAD_OPTIMIZER
                ]
        return layout


def _slots(optimizer: Any) -> list[tuple[int, Any, str, Any]]:
    """Each with the number that `state_dict` gives its weight, that weight, and its name."""
    return [
        (at, weight, name, slot)
        for at, weight in enumerate(weights_of(optimizer))
        for name, slot in internals.slots_of(optimizer, weight).items()
        if isinstance(slot, Tensor)
    ]


def _overwrite(tensor: Any, array: Any) -> None:
    if tensor is not None:
        internals.overwrite(tensor, Tensor(array, dtype=tensor.dtype, device=tensor.device, no_cache=True))


def _put(tensor: weakref.ref[Any], array: Any) -> None:
    _overwrite(tensor(), array)


def _put_slot(optimizer: weakref.ref[Any], weight: weakref.ref[Any], name: str, array: Any) -> None:
    if optimizer() is not None:
        _overwrite(internals.slots_of(optimizer(), weight()).get(name), array)
