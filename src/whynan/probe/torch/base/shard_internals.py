"""The private API that says where FSDP, DTensor and ZeRO keep a rank's share of each weight."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Callable, NamedTuple, Optional, Tuple

import torch
from torch import Tensor, nn

Finder = Callable[[], Optional[Tensor]]
# A module's id, and the name of one of its parameters or buffers.
Member = Tuple[int, str]
FLAT_NAME = "_flat_param"
# The children by which wrappers hold their module. A checkpoint's names leave them out.
WRAPPED = frozenset({"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"})
# The weights that DeepSpeed really updates: under ZeRO 3, under ZeRO 1 and 2, and in bfloat16 with neither.
_MASTERS = ("fp32_partitioned_groups_flat", "single_partition_of_fp32_groups", "fp32_groups_flat_partition")


class Span(NamedTuple):
    """`length` elements of a flattened weight, from `start`. In the tensor that holds them, they begin `at`."""

    shape: Sequence[int]
    start: int
    length: int
    at: int


class Block(NamedTuple):
    """The whole tensor that holds it lies at these offsets in the weight."""

    shape: Sequence[int]
    offsets: Sequence[int]
    # Another rank has the same values, and writes them.
    is_spare: bool = False


def lasting_shards(modules: Iterable[nn.Module]) -> tuple[list[Finder], set[Member]]:
    """FSDP's shards, and the members that they stand for. Amid a step, those are whole weights that it throws away."""
    finders: list[Finder] = []
    members: set[Member] = set()
    for module in modules:
        if (flat := _flat_weight_of(module)) is not None:
            finders += [partial(_flat_weight_in, weakref.ref(module))] * flat.requires_grad
            members.update((id(each.module), each.param_name) for each in (*flat._param_infos, *_shared_in(flat)))
            members.add((id(module.module), FLAT_NAME))
        for weight in _fsdp2_weights_of(module):
            finders += [partial(_shard_in, weakref.ref(weight))] * weight.sharded_param.requires_grad
            members.update(_members_of(weight))
    return finders, members


def is_flattened(weight: Tensor) -> bool:
    """With `use_orig_params`, FSDP1 gives the optimizer views of its flat weight."""
    return getattr(weight, "_fsdp_flattened", False) and not hasattr(weight, "_param_infos")


def own_part(tensor: Tensor) -> Tensor:
    """Of FSDP1's flat weight or of a weight under ZeRO 3, whether or not it is gathered just now."""
    fields = getattr(tensor, "__dict__", {})
    part = fields.get("_local_shard", fields.get("ds_tensor"))
    return tensor if part is None else part


def gathered_copy(finder: Finder) -> Tensor | None:
    """ZeRO 3 keeps small weights whole as well, and gathers them again only after an update."""
    weight = finder()
    return weight.data if weight is not None and getattr(weight, "ds_persist", False) else None


def masters_of(roots: Iterable[nn.Module], optimizer: Any) -> Callable[[], list[Tensor]] | None:
    """DeepSpeed lends them to the optimizer one at a time, so its groups do not tell."""
    for zero in _zero_optimizers(roots):
        name = next((name for name in _MASTERS if name in vars(zero)), None)
        if name is not None and zero.optimizer is optimizer:
            return partial(_masters_in, weakref.ref(zero), name)
    return None


def flat_spans(module: nn.Module) -> Iterator[tuple[Tensor, Tensor | None, list[Member], Span]]:
    """Of each weight that this FSDP1 wrapper has flattened: the flat weight, the optimizer's view, and its members."""
    flat = _flat_weight_of(module)
    for at, (weight, share) in enumerate(zip(flat._param_infos, flat._shard_param_infos) if flat is not None else ()):
        own = weight.module, weight.param_name
        tied = [each for each in _shared_in(flat) if (each.prim_module, each.prim_param_name) == own]
        place = (share.intra_param_start_idx, share.numel_in_shard, share.offset_in_shard)
        span = Span(flat._shapes[at], *(place if share.in_shard else (0, 0, 0)))
        view = flat._params[at] if flat._params else None
        yield flat, view, [(id(each.module), each.param_name) for each in (weight, *tied)], span


def fsdp2_shards(module: nn.Module) -> Iterator[tuple[Tensor, list[Member]]]:
    return ((weight.sharded_param, _members_of(weight)) for weight in _fsdp2_weights_of(module))


def master_spans(roots: Iterable[nn.Module]) -> dict[int, tuple[Tensor, Span]]:
    """By the id of a weight under ZeRO 3: the master that holds its share. One that is swapped out is empty."""
    found = {}
    for zero in _zero_optimizers(roots):
        for master, group in zip(vars(zero).get(_MASTERS[0], ()), vars(zero).get("fp16_groups", ())):
            at = 0
            for weight in group if master.numel() else ():
                found[id(weight)] = master, _zero_span(weight, at)
                at += weight.ds_tensor.ds_numel
    return found


def place_of(tensor: Any) -> Span | Block:
    """Where this rank's values of a parameter or a buffer belong."""
    if hasattr(tensor, "ds_tensor"):
        return _zero_span(tensor, 0)
    if not hasattr(tensor, "_local_tensor"):
        return Block(tensor.shape, [0] * tensor.dim())
    coordinates = tensor.device_mesh.get_coordinate()
    if coordinates is None:
        return Block(tensor.shape, [0] * tensor.dim(), is_spare=True)
    is_spare = any(at and placement.is_replicate() for at, placement in zip(coordinates, tensor.placements))
    return Block(tensor.shape, tensor.__create_chunk_list__()[0].offsets, is_spare)


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def pipeline_stages() -> dict[int, nn.Module]:
    """This rank's modules, by the number of their stage."""
    stages: Any = sys.modules.get("torch.distributed.pipelining.stage")
    if stages is None:
        return {}
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, stages._PipelineStageBase)}
    return {each.stage_index: each.submod for each in objects if type(each) in kinds}


def _zero_span(weight: Any, at: int) -> Span:
    length = weight.ds_tensor.ds_numel
    start = length * torch.distributed.get_rank(weight.ds_process_group)
    return Span(weight.ds_shape, start, max(0, min(length, weight.ds_numel - start)), at)


def _zero_optimizers(roots: Iterable[nn.Module]) -> list[Any]:
    engines = (root for root in roots if any(kind.__name__ == "DeepSpeedEngine" for kind in type(root).__mro__))
    return [engine.optimizer for engine in engines if engine.optimizer is not None]


def _masters_in(zero: weakref.ref[Any], name: str) -> list[Tensor]:
    return list(getattr(zero(), name, ()))


def _flat_weight_of(module: nn.Module | None) -> Any:
    if type(module).__name__ != "FullyShardedDataParallel":
        return None
    # Before 2.1, a wrapper had a list of them.
    handle = vars(module).get("_handle") or next(iter(vars(module).get("_handles", ())), None)
    return handle and handle.flat_param


def _flat_weight_in(module: weakref.ref[nn.Module]) -> Any:
    return _flat_weight_of(module())


def _shared_in(flat: Any) -> Sequence[Any]:
    return flat._shared_param_infos or ()


def _fsdp2_weights_of(module: Any) -> list[Any]:
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [weight for group in groups if group for weight in group.fsdp_params]


def _members_of(weight: Any) -> list[Member]:
    place = weight._module_info
    return list(zip(map(id, (place.module, *place.shared_modules)), (place.param_name, *place.shared_param_names)))


def _shard_in(weight: weakref.ref[Any]) -> Tensor | None:
    return getattr(weight(), "sharded_param", None)
