"""The weights, buffers and optimizer state of the models in training, as the core's rescue file needs them."""

from __future__ import annotations

import weakref
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor, nn

from ...core.stop.rescue import NoRescue
from ...oplist.stop.array_state import instances_of, numbered, owners, script_names
from ...oplist.stop.models import Model
from ..base import internals, measure
from ..record.calls import mapped, tensors_in

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class State:
    suffix, device_seconds = ".pt", 0.0

    def __init__(self, models: list[Model], optimizers: list[Any], earlier: State | None) -> None:
        """A bad forward pass has already corrupted its running statistics, so those come from `earlier`."""
        weights = {key: weight for model in models for key, weight in model.weights.items()}
        buffers = {key: buffer for model in models for key, buffer in model.companions.items()}
        self._weights = list(weights)
        self._live = {key: weakref.ref(tensor) for key, tensor in {**weights, **buffers}.items()}
        self._values = {key: tensor.detach() for key, tensor in {**weights, **buffers}.items()}
        for (key, buffer), is_finite in zip(buffers.items(), measure.which_are_finite(list(buffers.values()))):
            before = None if is_finite or earlier is None else earlier._value_of(buffer)
            self._values[key] = self._values[key] if before is None else before
        used = [each for each in optimizers if any(id(weight) in weights for weight in weights_of(each))]
        self._optimizers = list(map(weakref.ref, used))
        # Not the subclass's own, which may talk to other ranks.
        self._slots = [mapped(torch.optim.Optimizer.state_dict(each), Tensor.detach) for each in used]
        self.on_accelerator = any(weight.device.type != "cpu" for weight in weights.values())
        self._lines: list[str] = []

    def _value_of(self, tensor: Tensor) -> Tensor | None:
        is_kept = id(tensor) in self._values and self._live[id(tensor)]() is tensor
        return self._values[id(tensor)] if is_kept else None

    def size(self, whole: bool) -> int:
        frozen = [w for each in self._modules() for w in each.parameters() if not w.requires_grad] if whole else []
        tensors = (*tensors_in((self._values, self._slots)), *frozen)
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    def copy_to_host(self) -> None:
        self._values, self._slots = mapped((self._values, self._slots), lambda tensor: tensor.to("cpu", copy=True))

    def _modules(self) -> list[nn.Module]:
        whole = [each for each in instances_of(nn.Module) if "_modules" in vars(each)]
        named = script_names()
        whole.sort(key=lambda each: id(each) not in named)
        return owners(self._weights, ((m, map(id, m.parameters())) for m in whole if not isinstance(m, _WRAPPERS)))

    def _healed_step(self, name: str, tensor: Tensor) -> Tensor:
        value = self._value_of(tensor)
        value = tensor.detach() if value is None else value
        if value.is_floating_point() and not value.is_sparse and not tensor.requires_grad:
            return torch.where(value.isnan(), torch.full_like(value, float("var" in name)), value)
        return value

    @property
    def _is_sound(self) -> bool:
        return bool(self._values) and measure.are_finite([self._values[key] for key in self._weights])

    def write(self, file: BinaryIO) -> None:
        if not self._is_sound:
            raise NoRescue("the weights were already corrupted when they were first seen")
        modules, names = self._modules(), script_names()
        models = [
            {name: self._healed_step(name, each) for name, each in module.state_dict(keep_vars=True).items()}
            for module in modules
        ]
        self._lines = [
            f'{names.get(id(each), numbered(kind, at))}.load_state_dict(rescue["{kind}s"][{at}])'
            for kind, members in (("model", modules), ("optimizer", [each() for each in self._optimizers]))
            for at, each in enumerate(members)
        ]
        owned = {id(weight) for module in modules for weight in module.parameters()}
        loose = [key for key in self._weights if key not in owned]
        for number, key in enumerate(loose):
            name = names.get(key, numbered("weight", number))
            self._lines.append(f'{name}.data.copy_(rescue["models"][{len(modules)}]["{number}"])')
        models += [{str(number): self._values[key] for number, key in enumerate(loose)}] * bool(loose)
        internals.save({"models": models, "optimizers": mapped(self._slots, np.generic.item, np.generic)}, file)

    def move_to_file(self, path: str) -> None:
        """PyTorch 1 can only read a file whole, for which there is no room. So nothing can be put back."""
        self._values, self._slots = {}, []

    def load_lines(self, path: str) -> list[str]:
        return [f'rescue = torch.load({path!r}, map_location="cpu")', *self._lines]

    def put_back(self) -> bool:
        if not self._is_sound:
            return False
        for module in self._modules():
            for name, buffer in module.named_buffers():
                buffer.data.copy_(self._healed_step(name, buffer))
        for key in self._weights:
            if (weight := self._live[key]()) is not None:
                weight.data.copy_(self._values[key])
        for reference, slots in zip(self._optimizers, self._slots):
            if (optimizer := reference()) is not None:
                groups = torch.optim.Optimizer.state_dict(optimizer)["param_groups"]  # the schedule goes on
                torch.optim.Optimizer.load_state_dict(optimizer, {**slots, "param_groups": groups})
        return True


def weights_of(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
