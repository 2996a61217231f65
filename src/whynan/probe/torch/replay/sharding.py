"""Replay a model that FSDP2 has sharded: all ranks gather its weights once, and one of them then works alone."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..base import distributed_internals, internals
from ..base.devices import free_bytes
from ..record.calls import Call

# The weights, their gradients, and room for the step.
_COPIES_NEEDED = 3


def is_foreign_engine(module: nn.Module) -> bool:
    return any(kind.__name__ in ("FullyShardedDataParallel", "DeepSpeedEngine") for kind in type(module).__mro__)


def deepspeed_engine(calls: Iterable[Call]) -> Any:
    """The engine that these calls went through, or None."""
    if "deepspeed" not in sys.modules:
        return None
    roots = (root for call in calls if call.modules is not None for root in call.modules.modules()[:1])
    return next(
        (root for root in roots if any(kind.__name__ == "DeepSpeedEngine" for kind in type(root).__mro__)), None
    )


def splits_weights(root: nn.Module) -> bool:
    """Each rank then holds only a part of them."""
    is_wrapped = any(type(module).__name__ == "FullyShardedDataParallel" for module in root.modules())
    return is_wrapped or any(map(distributed_internals.is_split, root.parameters()))


def sharded_modules(modules: Iterable[nn.Module]) -> list[Any]:
    return [module for module in modules if distributed_internals.is_sharded_module(module)]


def gather(modules: list[Any], keep: bool) -> dict[int, Tensor]:
    """The whole weights by the id of their shard; none if they would not fit. The collectives run in any case."""
    for module in modules:
        module.reshard()
    shards = {id(s): (s, dtype) for module in modules for s, dtype in distributed_internals.sharded_parameters(module)}
    size = sum(shard.numel() * dtype.itemsize for shard, dtype in shards.values())
    free = free_bytes(next(iter(shards.values()))[0].device) if shards and keep else None
    keep = keep and (free is None or _COPIES_NEEDED * size < free)
    whole = {}
    with torch.no_grad():
        for key, (shard, dtype) in shards.items():
            weight = shard.full_tensor()  # type: ignore[attr-defined]
            if keep:
                whole[key] = weight.to(dtype, copy=True)
    return whole


def unshard(module: nn.Module) -> None:
    """Inside a sandbox: keep FSDP2's casts, and drop its collectives."""
    policy = distributed_internals.remove_sharding_hooks(module)
    if policy.cast_forward_inputs and policy.param_dtype:
        module.register_forward_pre_hook(partial(_cast_inputs, policy.param_dtype), prepend=True, with_kwargs=True)
    if policy.output_dtype:
        module.register_forward_hook(lambda _, args, output: _cast(policy.output_dtype, output))


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast(dtype, (args, kwargs))


def _cast(dtype: torch.dtype, values: Any) -> Any:
    return internals.tree_map(lambda v: v.to(dtype) if isinstance(v, Tensor) and v.is_floating_point() else v, values)
