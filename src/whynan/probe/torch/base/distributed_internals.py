"""The private API of torch.distributed, DDP and FSDP2."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Callable

import torch
from torch import Tensor, nn

from ...core.base.patcher import Patcher

# FSDP2's home since 2.6, and before.
_FSDP_PACKAGES = ("torch.distributed.fsdp._fully_shard", "torch.distributed._composable.fsdp")
_C10D: Any = torch.distributed.distributed_c10d if torch.distributed.is_available() else None


def is_in_job() -> bool:
    """`is_initialized` without its layers, since every step of a lone process asks."""
    return _C10D is not None and _C10D._world.default_pg is not None


def default_store() -> Any:
    return _PaddedStore(_C10D._get_default_store())


class _PaddedStore:
    """Some releases make the bytes of a store's answer without holding the interpreter lock.

    Python's caches and its allocator for small objects crash over that, so every value is too long for them.
    """

    _PADDED_BYTES = 513
    _NEVER_STORED = "whynan: absent"

    def __init__(self, store: Any) -> None:
        self._store, self.add = store, store.add

    def set(self, key: str, value: str) -> None:
        self._store.set(key, self._padded(value))

    def get(self, key: str) -> bytes:
        return bytes(self._store.get(key)).rstrip()

    def compare_set(self, key: str, expected: str, desired: str) -> bytes:
        return bytes(self._store.compare_set(key, expected and self._padded(expected), self._padded(desired))).rstrip()

    def check(self, keys: list[str]) -> bool:
        if hasattr(self._store, "check"):
            return bool(self._store.check(keys))
        # An exchange of a missing key changes nothing, and answers with the value that was expected.
        return all(self.compare_set(key, self._NEVER_STORED, "") != self._NEVER_STORED.encode() for key in keys)

    def _padded(self, value: str) -> str:
        return value.ljust(self._PADDED_BYTES)


def group_named(name: str) -> Any:
    return _C10D._resolve_process_group(name)


def usual_backend(device_type: str) -> str:
    backends = getattr(torch.distributed.Backend, "default_device_backend_map", {"cuda": "nccl"})
    return str(backends.get(device_type, "gloo"))


def timeout_of(group: Any) -> float | None:
    timeouts = []
    # 2.0 does not say which types of device a group serves.
    for device in getattr(group, "_device_types", map(torch.device, ("cpu", "cuda"))):
        with contextlib.suppress(AttributeError, RuntimeError):
            timeouts.append(group._get_backend(device).options._timeout.total_seconds())
    return min(timeouts, default=None)


def after_gradients_before_reduction(root: Tensor, callback: Callable[[], None]) -> Any:
    """The engine runs final callbacks in order. DDP's, which overwrites the gradients, is queued after this one."""
    return root.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(callback))


def on_receipt(note: Callable[[Tensor], None], patcher: Patcher) -> None:
    """Every collective checks its arguments through these two, however the script imported it."""

    def noting(check: Callable[[Any, str], None]) -> Callable[[Any, str], None]:
        def check_and_note(value: Any, name: str) -> None:
            check(value, name)
            only_sends = name == "tensor" and sys._getframe(1).f_code.co_name in ("isend", "all_gather", "gather")
            if not (only_sends or name.startswith("input")):
                for tensor in value if isinstance(value, list) else [value]:
                    note(tensor)

        return check_and_note

    for name in ("_check_single_tensor", "_check_tensor_list"):
        patcher.wrap(_C10D, name, noting)


def on_sharded_reduction(see: Callable[[list[Tensor]], None]) -> bool:
    """`see` gets this rank's whole gradients, just before FSDP2 scatters them. False if FSDP2 is not loaded."""
    loaded = (sys.modules.get(f"{package}._fsdp_param_group") for package in _FSDP_PACKAGES)
    module: Any = next((each for each in loaded if hasattr(each, "foreach_reduce")), None)
    if module is None:
        return False
    reduce = module.foreach_reduce

    def see_and_reduce(parameters: Any, gradients: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        see(gradients)
        return reduce(parameters, gradients, *args, **kwargs)

    module.foreach_reduce = see_and_reduce
    return True


def empty_buckets(model: Any) -> list[Any]:
    return list(model.reducer._get_zeros_like_grad_buckets())


def run_comm_hook(model: Any, bucket: Any) -> Any:
    return model.reducer._run_comm_hook(bucket)


def comm_hook_name(model: Any) -> str | None:
    return model._get_ddp_logging_data().get("comm_hook") or None


def is_sharded_module(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def is_distributed_tensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def is_split(weight: Tensor) -> bool:
    """By FSDP2, tensor parallelism or ZeRO 3."""
    return is_distributed_tensor(weight) or hasattr(weight, "ds_tensor")


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The model inside a wrapper whose own `state_dict` would put a prefix on every name."""
    names = {kind.__name__ for kind in type(module).__mro__}
    if not names.isdisjoint(("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")):
        return module.module  # type: ignore[return-value]
    return module._modules.get("_orig_mod") if "OptimizedModule" in names else None


def identity_across_replicas(module: nn.Module) -> int:
    """nn.DataParallel's replicas are shallow copies, which share their original's hooks."""
    return id(vars(module).get("_forward_hooks", module))
