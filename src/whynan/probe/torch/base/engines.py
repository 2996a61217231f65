"""The private API of the engines that split a model: FSDP2, FSDP1, DeepSpeed and tensor parallelism."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...core.base.errors import NotRun
from . import compat, distributed_internals, internals

FSDP1, DEEPSPEED = "FullyShardedDataParallel", "DeepSpeedEngine"
FUNCTIONAL_COLLECTIVES = "_c10d_functional"
# Where DeepSpeed's optimizers keep the gradients that they have taken out of `.grad`.
_TAKEN_GRADIENTS = ("averaged_gradients", "all_grad_tensors", "fp32_groups_gradients_flat")
_MASTER_WEIGHTS = ("fp32_partitioned_groups_flat", "single_partition_of_fp32_groups", "fp32_groups_flat_partition",
                   "fp32_groups_flat")  # fmt: skip


@dataclass
class Shard:
    """This rank's part of one weight."""

    places: list[tuple[nn.Module, str]]
    shape: torch.Size
    # Of the whole weight, as the step computes with it.
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    values: Tensor
    # Where `values` begin along `dim`; with no `dim`, in the flattened weight.
    start: int
    dim: int | None
    group: Any
    # All that gather when one does. With a second kind of parallelism, they are several groups.
    ranks: list[int]
    # How tensor parallelism splits it further. `shape` is then that of one such part.
    layout: Any = None

    def whole(self) -> Tensor:
        """The ranks of `group` call this together. Each element has one owner, so the sum is exact."""
        whole = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        if self.values.numel():
            target = whole.view(-1) if self.dim is None else whole
            target.narrow(self.dim or 0, self.start, self.values.shape[self.dim or 0]).copy_(self.values)
        if self.group is not None and self.group.size() > 1:
            self.group.allreduce([whole]).wait()
        return whole


def is_a(module: nn.Module, name: str) -> bool:
    """By name, so that no engine is imported for a script that does not use it."""
    return any(kind.__name__ == name for kind in type(module).__mro__)


def shards_in(modules: Iterable[nn.Module]) -> list[Shard]:
    """In an order that all ranks share."""
    found: list[Shard] = []
    partitioned: dict[int, Shard] = {}
    for module in {id(module): module for module in modules}.values():
        if distributed_internals.is_sharded_module(module):
            found += _fsdp2_shards(module)
        elif is_a(module, FSDP1):
            found += _fsdp1_shards(module)
        for name, weight in internals.parameters_of(module).items():
            if hasattr(weight, "ds_tensor"):
                partitioned.setdefault(id(weight), _zero3_shard(weight)).places.append((module, name))
    return [*{(id(shard.places[0][0]), shard.places[0][1]): shard for shard in found}.values(), *partitioned.values()]


def _ranks_of(group: Any) -> list[int]:
    return list(dist.get_process_group_ranks(group or dist.group.WORLD))


def _fsdp2_shards(module: Any) -> Iterator[Shard]:
    state = module._get_fsdp_state()
    for weights in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
        for each in weights.fsdp_params:
            info, weight = each._module_info, each.sharded_param
            group, dim = getattr(each.mesh_info, "shard_process_group", None), each.fsdp_placement.dim
            start = -(-each._orig_size[dim] // group.size()) * group.rank() if group else 0
            layout = getattr(each, "_unsharded_dtensor_spec", None) or getattr(each, "_tp_spec", None)
            yield Shard(
                [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names)],
                each._orig_size,
                getattr(each, "param_dtype", None) or weight.dtype,
                each.device,
                weight.requires_grad,
                weight._local_tensor.detach(),
                start,
                dim,
                group,
                sorted(weight.device_mesh.mesh.flatten().tolist()) if layout or not group else _ranks_of(group),
                layout,
            )


def _fsdp1_shards(wrapper: Any) -> Iterator[Shard]:
    handle = wrapper._handle
    if handle is None:
        return
    flat, group = handle.flat_param, handle.process_group if handle.uses_sharded_strategy else None
    local = getattr(flat, "_local_shard", flat).detach()
    for at, ((name, module, _), shape, part) in enumerate(
        zip(flat._param_infos, flat._shapes, flat._shard_param_infos)
    ):
        shared = [
            (each.module, each.param_name)
            for each in flat._shared_param_infos
            if each.prim_module is module and each.prim_param_name == name
        ]
        yield Shard(
            [(module, name), *shared],
            shape,
            handle._fwd_bwd_param_dtype,
            handle.device,
            (flat._params[at] if flat._params else flat).requires_grad,
            local.narrow(0, part.offset_in_shard or 0, part.numel_in_shard or 0),
            part.intra_param_start_idx or 0,
            None,
            group,
            _ranks_of(group) if group else [dist.get_rank()],
        )


def _zero3_shard(weight: Any) -> Shard:
    group: Any = weight.ds_process_group or dist.group.WORLD
    values = weight.ds_tensor.detach()
    start = weight.ds_tensor.ds_numel * group.rank()
    values = values[: max(0, weight.ds_numel - start)]
    shape, ranks = torch.Size(weight.ds_shape), _ranks_of(group)
    return Shard([], shape, weight.dtype, weight.device, weight.requires_grad, values, start, None, group, ranks)


def check_replayable(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if is_a(module, "PipelineEngine"):
            raise NotRun("whynan cannot replay DeepSpeed's pipeline")
        for _, weight in internals.parameters_of(module).items():
            part = getattr(weight, "ds_tensor", None)
            if part is not None and part.numel() != part.ds_numel:
                raise NotRun("the weights are offloaded to a disk")


def flat_weights(modules: Iterable[Any]) -> list[Tensor]:
    """FSDP1's gradients reach these, whichever weights its modules show."""
    return [each._handle.flat_param for each in modules if is_a(each, FSDP1) and each._handle is not None]


def bypass(module: Any) -> None:
    """Inside a sandbox: keep an engine's casts, and drop its collectives and bookkeeping."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if _is_an_engines(hook)]:
            del hooks[key]
    if distributed_internals.is_sharded_module(module):
        policy = module._get_fsdp_state()._mp_policy
        if policy.cast_forward_inputs and policy.param_dtype:
            cast_inputs = partial(_cast_inputs, policy.param_dtype)
            module.register_forward_pre_hook(cast_inputs, prepend=True, with_kwargs=True)
        if policy.output_dtype:
            module.register_forward_hook(lambda _, args, output: _cast(policy.output_dtype, output))
    elif is_a(module, FSDP1):
        vars(module)["forward"] = partial(_fsdp1_forward, module)
    elif is_a(module, DEEPSPEED):
        vars(module)["forward"] = partial(_deepspeed_forward, module)


def _is_an_engines(hook: Any) -> bool:
    owners = "torch.distributed.fsdp", "torch.distributed._composable.fsdp", "deepspeed"
    return str(getattr(hook, "__module__", "")).startswith(owners)


def _fsdp1_forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    policy, inputs = wrapper.mixed_precision, (args, kwargs)
    if wrapper._is_root:
        inputs = internals.tree_map(lambda v: v.to(wrapper.compute_device) if isinstance(v, Tensor) else v, inputs)
    if policy.param_dtype and (policy.cast_forward_inputs or (wrapper._is_root and policy.cast_root_forward_inputs)):
        inputs = _cast(policy.param_dtype, inputs)
    return wrapper._fsdp_wrapped_module(*inputs[0], **inputs[1])


def _deepspeed_forward(engine: Any, *args: Any, **kwargs: Any) -> Any:
    autocast = getattr(sys.modules["deepspeed.runtime.engine"], "autocast_if_enabled", contextlib.nullcontext)
    with autocast(engine):
        return engine.module(*(_cast(torch.float16, args) if engine.fp16_auto_cast() else args), **kwargs)


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast(dtype, (args, kwargs))


def _cast(dtype: torch.dtype, values: Any) -> Any:
    return internals.tree_map(lambda v: v.to(dtype) if isinstance(v, Tensor) and v.is_floating_point() else v, values)


def reduces_this_pass(module: Any) -> bool:
    """Not under `no_sync`, nor amid an accumulation that ZeRO 1 keeps on each rank."""
    if distributed_internals.is_sharded_module(module):
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        return all(group.reduce_grads for group in groups if group)
    if is_a(module, DEEPSPEED):
        return bool(module.zero_optimization_partition_gradients() or module.is_gradient_accumulation_boundary())
    return bool(vars(module).get("_sync_gradients", True))


def taken_gradients(engine: Any) -> list[Tensor]:
    """This rank's part of them, after DeepSpeed's reduction."""
    found = [getattr(engine.optimizer, name, None) for name in _TAKEN_GRADIENTS]
    if getattr(engine.optimizer, "offload_optimizer", False):
        found.append(getattr(engine.optimizer, "grad_partitions_flat_buffer", None))
    groups = [group for each in found for group in (each.values() if isinstance(each, dict) else [each])]
    flat = [each for group in groups for each in (group if isinstance(group, (list, tuple)) else [group])]
    return list({id(each): each for each in flat if isinstance(each, Tensor)}.values())


def hides_gradients(engine: Any) -> bool:
    """ZeRO 1 and 2 add them up in several places when they offload."""
    return bool(getattr(engine.optimizer, "cpu_offload", False))


def master_weights(engine: Any) -> list[Tensor]:
    """What DeepSpeed hands to PyTorch's optimizer."""
    return [each for name in _MASTER_WEIGHTS for each in getattr(engine.optimizer, name, ())]


def partners_in(modules: Iterable[nn.Module], shards: list[Shard]) -> list[int]:
    """The ranks that tensor parallelism has share this one's batch."""
    sharded = {(id(module), name) for shard in shards for module, name in shard.places}
    meshes = [shard.layout.mesh for shard in shards if shard.layout is not None]
    meshes += [
        weight.device_mesh
        for module in modules
        for name, weight in internals.parameters_of(module).items()
        if distributed_internals.is_distributed_tensor(weight) and (id(module), name) not in sharded
    ]
    return sorted(
        {rank for mesh in {id(mesh): mesh for mesh in meshes}.values() for rank in mesh.mesh.flatten().tolist()}
    )


def laid_out(local: Tensor, layout: Any) -> Tensor:
    kind = sys.modules["torch.distributed.tensor"].DTensor
    tensor: Tensor = kind.from_local(
        local, layout.mesh, layout.placements, run_check=False, shape=layout.shape, stride=layout.stride
    )
    return tensor


def layout_of(tensor: Tensor) -> Any:
    return getattr(tensor, "_spec", None)


def wraps_local_tensors(types: Iterable[type]) -> bool:
    return any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types)


def ranks_of_collective(op: Any, args: Any, kwargs: dict[str, Any]) -> list[int]:
    group = internals.named_arguments(op, args, kwargs).get("group_name")
    return _ranks_of(distributed_internals.group_named(group) if isinstance(group, str) else group)


def completed(result: Any) -> Any:
    """A functional collective returns before its result is there."""
    for tensor in compat.tree_leaves(result):
        getattr(torch.ops, FUNCTIONAL_COLLECTIVES).wait_tensor(tensor)
    return result
