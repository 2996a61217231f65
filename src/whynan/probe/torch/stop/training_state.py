"""The core's `TrainingState` for PyTorch."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, BinaryIO, Callable, Optional

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...core.stop.rescue import NoRescue
from ..base import compat, distributed_internals, internals, measure, shard_internals
from ..record.calls import size_in_bytes
from ..record.optimizers import weights_of
from ..replay import sharding
from . import pinned_copy
from .sharded_rescue import Model, SavedOptimizer, ShardedRescue

# Finds a tensor of the script's again, without keeping its model alive. A weak reference would bar `swap_tensors`.
Finder = Callable[[], Optional[Tensor]]
# A state this small leaves its device in one piece. In a larger one, the copying outweighs the waits.
_MOST_BYTES_JOINED = 8 << 20
_is_lazy = nn.parameter.is_lazy


class State:
    suffix = ".pt"
    is_snapshot = False

    def __init__(
        self,
        roots: list[nn.Module],
        optimizers: list[Optimizer],
        updated_by_hand: Sequence[Tensor],
        earlier_buffers: dict[tuple[int, str], Tensor],
    ) -> None:
        self._roots, self._optimizers = list(map(weakref.ref, roots)), list(map(weakref.ref, optimizers))
        found: dict[int, tuple[Finder, Tensor]] = {}
        modules = {id(module): module for root in roots for module in root.modules()}.values()
        shards, sharded_members = shard_internals.lasting_shards(modules)
        found.update({id(shard): (finder, shard) for finder in shards if (shard := finder()) is not None})
        for module in modules:
            _, parameters, buffers = internals.members_of(module)
            for name, tensor in (*parameters.items(), *buffers.items()):
                if (id(module), name) in sharded_members:
                    continue
                if tensor is not None and (tensor.requires_grad or name in buffers) and not _is_lazy(tensor):
                    before = earlier_buffers.get((id(module), name))
                    value = tensor if before is None or measure.is_finite(tensor) else before
                    found.setdefault(id(tensor), (partial(member_of, weakref.ref(module), name), value))
        in_modules = len(found)
        self._weight_lists = [
            shard_internals.masters_of(roots, each) or partial(_weights_of, weakref.ref(each)) for each in optimizers
        ]
        for weights in self._weight_lists:
            for index, weight in enumerate(weights()):
                if weight.requires_grad and not _is_lazy(weight) and not shard_internals.is_flattened(weight):
                    found.setdefault(id(weight), (partial(_weight, weights, index), weight))
        for weight in updated_by_hand:
            found.setdefault(id(weight), (partial(_itself, weight), weight))
        self._finders = [finder for finder, _ in found.values()]
        self._values = [_local(value) for _, value in found.values()]
        self._loose_from = in_modules
        self._others: list[tuple[Finder, Tensor | None]] = []
        self._optimizer_states = [_state_of(each, weights()) for each, weights in zip(optimizers, self._weight_lists)]
        self._is_sharded = any(map(sharding.splits_weights, roots))
        if self._is_sharded:
            self.add([partial(shard_internals.gathered_copy, finder) for finder in self._finders])
        self._is_copy_of_rank_0 = _is_copy_of_rank_0(roots)
        self.on_accelerator = any(value is not None and not value.is_cpu for value in self._values)
        self._names: list[tuple[int, str] | None] = []
        self._labels: list[str] = []
        self._pinned: pinned_copy.PinnedCopy | None = None

    def add(self, finders: list[Finder]) -> None:
        """These are put back with the rest, and stay out of the file."""
        self._others += [(finder, _local(tensor)) for finder in finders if (tensor := finder()) is not None]

    def saved_values(self) -> dict[int, Tensor]:
        """By the id of the script's tensor."""
        self._wait_for_copy()
        return {id(finder()): value for finder, value in zip(self._finders, self._values) if value is not None}

    def saved_slots(self, optimizer: Optimizer) -> dict[int, Any]:
        """By the place of the weight."""
        self._wait_for_copy()
        saved = (
            state for reference, state in zip(self._optimizers, self._optimizer_states) if reference() is optimizer
        )
        return dict(next(saved, {"state": {}})["state"])

    def _tensors(self) -> list[Tensor]:
        values = self._values, self._optimizer_states, [value for _, value in self._others]
        return [each for each in compat.tree_leaves(values) if isinstance(each, Tensor)]

    def size(self, whole: bool) -> int:
        frozen = (
            [w for root in _alive(self._roots) for w in root.parameters() if not (w.requires_grad or _is_lazy(w))]
            if whole
            else []
        )
        shares = (share for weight in frozen if (share := _local(weight)) is not None)
        sizes = [] if whole else list(map(size_in_bytes, self._to_pin()))
        padding = sum(map(pinned_copy.memory_for, sizes)) - sum(sizes)
        return sum(map(size_in_bytes, (*self._tensors(), *shares))) + padding

    def _to_pin(self) -> list[Tensor]:
        tensors = self._tensors() if self.is_snapshot and self.on_accelerator else []
        is_large = sum(map(size_in_bytes, tensors)) > _MOST_BYTES_JOINED
        return list(filter(pinned_copy.is_possible, tensors)) if is_large else []

    def _wait_for_copy(self) -> None:
        if self._pinned is not None:
            self._pinned.wait()

    @property
    def device_seconds(self) -> float:
        return 0.0 if self._pinned is None else self._pinned.device_seconds

    def copy_to_host(self) -> None:
        self._wait_for_copy()
        if to_pin := self._to_pin():
            self._pinned = pinned_copy.PinnedCopy(to_pin)
            made = self._pinned.copies
        else:
            made = _copied_together(self._tensors()) if self.size(whole=False) <= _MOST_BYTES_JOINED else {}

        def copy(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return made[id(value)] if id(value) in made else value.to("cpu", copy=True)

        self._values = list(map(copy, self._values))
        self._others = [(finder, copy(value)) for finder, value in self._others]
        self._optimizer_states = [
            {**state, "state": internals.tree_map(copy, state["state"])} for state in self._optimizer_states
        ]

    def shards(self) -> ShardedRescue | None:
        """None unless the model is split among ranks."""
        self._wait_for_copy()
        roots = _alive(self._roots)
        trained = {id(module) for root in roots for module in root.modules()}
        stages = {
            at: stage
            for at, stage in shard_internals.pipeline_stages().items()
            if not roots or any(id(module) in trained for module in stage.modules())
        }
        self._is_sharded = self._is_sharded or bool(stages)
        if not self._is_sharded:
            return None
        live = [finder() for finder in self._finders]
        if not roots or any(tensor is None for tensor in live):
            raise NoRescue("the model no longer exists")
        self._drop_bad_optimizer_states()
        variables = _variables()
        models = [Model(stages[at], None, at) for at in sorted(stages)]
        models = models or [Model(owner, variables.get(id(owner)), None) for owner in _outermost(roots)]
        optimizers = [
            SavedOptimizer(weights(), state, variables.get(id(reference())))
            for reference, weights, state in zip(self._optimizers, self._weight_lists, self._optimizer_states)
        ]
        saved = self.saved_values()
        return ShardedRescue(models, optimizers, roots, lambda tensor: saved.get(id(tensor), _local(tensor)), _plain)

    def write(self, file: BinaryIO) -> None:
        self._wait_for_copy()
        if self._is_sharded:  # only for `move_to_file`
            internals.save([self._values, [value for _, value in self._others], self._optimizer_states], file)
            return
        if self._is_copy_of_rank_0:
            raise NoRescue
        live = [finder() for finder in self._finders]
        if not live or any(tensor is None for tensor in live):
            raise NoRescue("the model no longer exists")
        weights = (value for tensor, value in zip(live, self._values) if tensor is not None and tensor.requires_grad)
        if any(value is not None and measure.has_nan(value) for value in weights):
            raise NoRescue("the weights held NaN from the start")
        self._drop_bad_optimizer_states()
        places = {id(tensor): at for at, tensor in enumerate(live)}
        models: list[dict[str, Any]] = []
        self._names = [None] * len(live)
        owners = _outermost(_alive(self._roots))
        for owner in owners:
            models.append(content := {})
            for name, tensor in owner.state_dict(keep_vars=True).items():
                at = places.get(id(tensor))
                if at is not None:
                    self._names[at] = len(models) - 1, name
                content[name] = _plain(tensor) if at is None else self._values[at]
        loose = [at for at in range(self._loose_from, len(live)) if self._names[at] is None]
        if loose:
            models.append({str(index): self._values[at] for index, at in enumerate(loose)})
            for index, at in enumerate(loose):
                self._names[at] = len(models) - 1, str(index)
        self._labels = _load_statements(owners, self._optimizers, bool(loose))
        internals.save({"models": models, "optimizers": self._optimizer_states}, file)

    def _drop_bad_optimizer_states(self) -> None:
        """A checkpoint may have brought them, and they would corrupt the weights again."""
        for state in self._optimizer_states:
            slots = compat.tree_leaves(state["state"])
            if any(isinstance(slot, Tensor) and not measure.is_finite(slot) for slot in slots):
                state["state"] = {}

    def move_to_file(self, path: str) -> None:
        saved = compat.load_lazily(path)
        if self._is_sharded:
            self._values, others, self._optimizer_states = saved
            self._others = [(finder, value) for (finder, _), value in zip(self._others, others)]
            return
        self._values = [name and saved["models"][name[0]][name[1]] for name in self._names]
        self._optimizer_states = saved["optimizers"]

    def load_lines(self, path: str) -> list[str]:
        return [f'rescue = torch.load({path!r}, map_location="cpu", weights_only=True)', *self._labels]

    def put_back(self) -> bool:
        self._wait_for_copy()
        self._drop_bad_optimizer_states()
        restored = []
        with torch.no_grad(), internals.no_modes():
            for finder, value in (*zip(self._finders, self._values), *self._others):
                tensor = finder()
                target = None if tensor is None else _local(tensor)
                if target is not None and value is not None and target.shape == value.shape:
                    restored.append(target.copy_(value))
            for reference, weights, state in zip(self._optimizers, self._weight_lists, self._optimizer_states):
                if (optimizer := reference()) is not None:
                    _put_back_slots(optimizer, weights(), state["state"])
        return bool(restored) and not any(map(measure.has_nan, restored))


def _copied_together(tensors: list[Tensor]) -> dict[int, Tensor]:
    groups: dict[Any, list[Tensor]] = {}
    for each in tensors:
        if not each.is_cpu and internals.storage_of(each) is not None:
            groups.setdefault((each.device, each.dtype), []).append(each)
    copies = {}
    for members in groups.values():
        parts = torch.cat([each.reshape(-1) for each in members]).cpu().split([each.numel() for each in members])
        copies.update({id(each): part.view(each.shape).clone() for each, part in zip(members, parts)})
    return copies


def member_of(module: weakref.ref[nn.Module], name: str) -> Tensor | None:
    owner = module()
    tables = internals.members_of(owner)[1:] if owner is not None else ()
    return next((table[name] for table in tables if name in table), None)


def _weights_of(optimizer: weakref.ref[Optimizer]) -> list[Tensor]:
    owner = optimizer()
    return [] if owner is None else weights_of(owner)


def _weight(weights: Callable[[], list[Tensor]], index: int) -> Tensor | None:
    return next(iter(weights()[index:]), None)


def _itself(weight: Tensor) -> Tensor:
    return weight


def _alive(references: Iterable[weakref.ref[Any]]) -> list[Any]:
    return [each for reference in references if (each := reference()) is not None]


def _local(tensor: Tensor) -> Tensor | None:
    """This process's values. Writing to them does not count as a change, so a graph that holds them stays valid."""
    tensor = shard_internals.own_part(tensor)
    if tensor.layout is not torch.strided and not tensor.is_meta:
        return tensor.detach()
    values = internals.dense_part(tensor)
    if values is None:
        return None if _is_lazy(tensor) or tensor.is_meta or tensor.numel() else tensor.detach()
    return values.data


def _state_of(optimizer: Optimizer, weights: list[Tensor]) -> dict[str, Any]:
    """As `state_dict` gives it. That method may run the user's hooks, or talk to other ranks."""
    places = {id(weight): at for at, weight in enumerate(weights)}
    groups = [
        {
            **_plain({**group, "params": None}, Tensor.clone),
            "params": [places[id(weight)] for weight in group["params"] if id(weight) in places],
        }
        for group in optimizer.param_groups
    ]
    slots = {places[id(weight)]: _plain(each) for weight, each in optimizer.state.items() if id(weight) in places}
    return {"state": slots, "param_groups": groups}


def _plain(value: Any, convert: Callable[[Any], Any] = _itself) -> Any:
    """Of the types that `weights_only` loads. A schedule that uses NumPy leaves a rate of NumPy's type."""
    if isinstance(value, Tensor):
        values = _local(value)
        return None if values is None else convert(values)
    if isinstance(value, dict):
        return {key: _plain(each, convert) for key, each in value.items() if type(key) in (str, int)}
    if isinstance(value, (list, tuple)):
        return (tuple if isinstance(value, tuple) else list)([_plain(each, convert) for each in value])
    if type(value).__module__ == "numpy":
        return value.tolist()
    return value if type(value) in (bool, int, float, str, torch.dtype) else None


def _put_back_slots(optimizer: Optimizer, weights: list[Tensor], saved: dict[int, Any]) -> None:
    for at, weight in enumerate(weights):
        slots = optimizer.state.get(weight)
        if at not in saved:
            optimizer.state.pop(weight, None)
        for name, value in saved[at].items() if at in saved and isinstance(slots, dict) else ():
            target = _local(slots[name]) if isinstance(slots.get(name), Tensor) else None  # type: ignore[index, union-attr]
            if target is not None and isinstance(value, Tensor) and target.shape == value.shape:
                target.copy_(value)
            elif type(value) in (int, float):
                slots[name] = value  # type: ignore[index]


def _is_copy_of_rank_0(roots: list[nn.Module]) -> bool:
    is_replica = any(
        isinstance(root, nn.parallel.DistributedDataParallel) or sharding.is_foreign_engine(root) for root in roots
    )
    return is_replica and distributed_internals.is_in_job() and torch.distributed.get_rank() > 0


def _outermost(roots: list[nn.Module]) -> list[nn.Module]:
    """A script may call the parts of its model one by one, and would load the whole. Wrappers are taken off."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module)}
    modules = [each for each in objects if type(each) in kinds and "_modules" in vars(each)]
    parents = {id(child): each for each in modules for _, child in internals.children_of(each).items()}
    owners: dict[int, nn.Module] = {}
    for root in roots:
        seen = set()
        while id(root) in parents and id(root) not in seen:
            seen.add(id(root))
            root = parents[id(root)]
        while (inner := distributed_internals.wrapped_by(root)) is not None:
            root = inner
        owners.setdefault(id(root), root)
    return list(owners.values())


def _variables() -> dict[int, str]:
    """What the script calls its objects, by their ids."""
    return {id(value): name for name, value in [*vars(sys.modules["__main__"]).items()][::-1] if name.isidentifier()}


def _load_statements(models: list[nn.Module], optimizers: list[weakref.ref[Any]], has_loose: bool) -> list[str]:
    variables, lines = _variables(), []
    for kind, members in (("model", models), ("optimizer", [each() for each in optimizers])):
        for at, member in enumerate(members):
            name = variables.get(id(member)) or kind + f"_{at}" * (len(members) > 1)
            remark = "" if id(member) in variables else f"  # the {type(member).__name__}"
            lines.append(f'{name}.load_state_dict(rescue["{kind}s"][{at}]){remark}')
    return (
        lines + [f'# rescue["models"][{len(models)}] holds the weights that belong to no module, in order'] * has_loose
    )
