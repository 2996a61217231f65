"""PyTorch's private API. What differs between releases is in `compat`, and the patch points are in `hooks`."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

from ...core.base.locations import Locator
from . import compat

_C: Any = torch._C
_PLAIN = Tensor, nn.Parameter
_NEVER_RANDOM = frozenset({nn.Linear, nn.Embedding, nn.LayerNorm, nn.RNNCell, nn.GRUCell, nn.LSTMCell})

LOCATOR = Locator(os.path.dirname(torch.__file__), generated_code=("torchinductor_", "<eval_with_key>"))
MODULE_CALL_CODE: CodeType = nn.Module._call_impl.__code__
NormWithRunningStatistics = nn.modules.batchnorm._NormBase
BatchFetcher = torch.utils.data._utils.fetch._MapDatasetFetcher
SolverError: type[RuntimeError] = _C._LinAlgError
Op = torch._ops.OpOverload
STORAGES = torch.storage.TypedStorage, torch.UntypedStorage
# As it is before the probe's patch.
save = torch.serialization.save

no_function_modes = _C.DisableTorchFunction
running_node: Callable[[], Any] = _C._current_autograd_node
# It knows of the CPU's autocast, and not of every accelerator's.
any_autocast_is_on: Callable[[], bool] = _C._is_any_autocast_enabled
_count_modes: Callable[[], int] = _C._len_torch_function_stack
_count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
_pop_mode, _push_mode = _C._pop_torch_function_stack, _C._push_on_torch_function_stack
_tracing_state, _transforms_are_active = _C._get_tracing_state, _C._are_functorch_transforms_active
_running_graph_task: Callable[[], int] = _C._current_graph_task_id
_HAS_CUDA = torch.backends.cuda.is_built()
tree_map = _pytree.tree_map
# A module's own members by name. Those of a scripted module are no dicts.
children_of = operator.attrgetter("_modules")
parameters_of = operator.attrgetter("_parameters")
buffers_of = operator.attrgetter("_buffers")


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first op imports the compiler, which takes seconds


def members_of(module: nn.Module) -> tuple[Any, Any, Any]:
    """Its children, parameters and buffers, without the cost of a module's own way of finding attributes."""
    fields = module.__dict__
    try:
        return fields["_modules"], fields["_parameters"], fields["_buffers"]
    except KeyError:  # a subclass of ScriptModule keeps them in another module
        return children_of(module), parameters_of(module), buffers_of(module)


def draws_nothing(module: nn.Module) -> bool:
    """One of PyTorch's plain layers, with no hook. Keeping the generators' state would take longer than its call."""
    if type(module) not in _NEVER_RANDOM or "forward" in vars(module):
        return False
    shared = nn.modules.module
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or shared._global_forward_hooks
        or shared._global_forward_pre_hooks
    )


def has_dispatch_mode() -> bool:
    return bool(_C._len_torch_dispatch_stack())


@contextlib.contextmanager
def no_modes() -> Iterator[None]:
    with no_function_modes(), _disable_current_modes():
        yield


def in_backward() -> bool:
    return _running_graph_task() != -1


def values_are_real() -> bool:
    """Not so while tensors are traced or transformed, or a CUDA graph is captured: then nothing can be read."""
    if _tracing_state() or _transforms_are_active() or (_count_dispatch_modes() and _has_tracing_mode()):
        return False
    return not (_HAS_CUDA and is_capturing())


def _has_tracing_mode() -> bool:
    """By name, so that neither is imported for a script that does not use it."""
    kinds = {kind.__name__ for mode in _get_current_dispatch_mode_stack() for kind in type(mode).__mro__}
    return not kinds.isdisjoint({"FakeTensorMode", "ProxyTorchDispatchMode"})


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def remove_mode(mode: object) -> int | None:
    """By identity: popping would take the user's own mode, such as `with torch.device(...)`. Returns its place."""
    place = _count_modes() - 1
    if place < 0:
        return None
    top = _pop_mode()
    if top is mode:
        return place
    found = remove_mode(mode)
    _push_mode(top)
    return found


@compat.hidden_from_compiler
def insert_mode(mode: object, place: int = 0) -> None:
    """Beneath the user's modes, which pop themselves, but above the default device, which must stay lowest."""
    if not _count_modes():
        _push_mode(mode)
        return
    stack = [_pop_mode() for _ in range(_count_modes())][::-1]
    if compat.DEFAULT_DEVICE_IS_LOWEST and stack[0] is getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None):
        place = max(place, 1)
    stack.insert(place, mode)
    for entry in stack:
        _push_mode(entry)


def function_modes() -> list[object]:
    return [_C._get_function_stack_at(i) for i in range(_count_modes())]


def default_device() -> torch.device | None:
    """It is set by a mode, and a mode steps aside for each call that it has seen, such as `backward`."""
    for mode in reversed(function_modes()) if _count_modes() else ():
        if isinstance(mode, DeviceContext):
            return mode.device
    return None


def is_compiled(module: nn.Module) -> bool:
    return getattr(module, "_compiled_call_impl", None) is not None or type(module).__name__ == "OptimizedModule"


def scripts_as(function: Callable[..., Any], builtin: str) -> Callable[[], object]:
    """Returns how to undo that. The table goes by `id`, which another function could come to have."""
    torch.jit._builtins._register_builtin(function, builtin)
    return lambda: torch.jit._builtins._get_builtin_table().pop(id(function))


def point_scheduler_at(optimizer: torch.optim.Optimizer, step: Callable[..., Any]) -> None:
    wrapper = vars(optimizer).get("step")
    is_schedulers = hasattr(wrapper, "_wrapped_by_lr_sched") or hasattr(wrapper, "_with_counter")
    if wrapper is not None and is_schedulers and "func" in wrapper.__code__.co_freevars:
        wrapper.__closure__[wrapper.__code__.co_freevars.index("func")].cell_contents = step
        wrapper.__wrapped__ = step
        vars(wrapper).pop("watched_by", None)


def version_of(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def node_of(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view of a weight, made and written without gradients, refuses to say
        return None


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def post_accumulate_hooks(leaf: Tensor) -> dict[Any, Any]:
    return getattr(leaf, "_post_accumulate_grad_hooks", None) or {}


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or post_accumulate_hooks(leaf))


def global_module_hooks() -> list[Any]:
    return [hooks for name, hooks in vars(nn.modules.module).items() if name.startswith("_global_")]


def gradient_hooks(leaf: Tensor) -> list[Any]:
    return list((leaf._backward_hooks or {}).values())


def is_batch_of_seeds(seed: Any) -> bool:
    """With `is_grads_batched`, the pass runs under an older vmap, whose tensors look plain and cannot be read."""
    with no_function_modes():
        return type(seed) is Tensor and seed.layout is torch.strided and not _C._has_storage(seed)


def scale_of(scaler: Any) -> Tensor | None:
    """As a tensor: `get_scale` would synchronise."""
    scale: Tensor | None = scaler._scale
    return scale


def local_part(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def dense_part(tensor: Tensor) -> Tensor | None:
    """The values that this process holds, as a plain tensor."""
    tensor = local_part(tensor)
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or type(tensor).__name__ == "FakeTensor":
        return None
    # The derivative of `sgn`, and so the second of `abs`, is a tensor of zeros that has no memory.
    if type(tensor) in _PLAIN and tensor._is_zerotensor():
        return None
    if tensor.layout is torch.sparse_coo:
        return tensor._values()
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor.values() if not tensor.is_mkldnn else None
    # Sharding engines free the memory under a live tensor, and reading it then crashes the process.
    is_freed = type(tensor) in _PLAIN and not tensor.untyped_storage().nbytes()
    return None if tensor.is_quantized or is_freed else tensor


def rows_in(sparse: Tensor) -> Tensor:
    """With repeats: `indices` wants the tensor coalesced first."""
    return sparse._indices()[0]


def storage_of(tensor: Tensor) -> StorageWeakRef | None:
    """A name for the tensor's memory, shared by its views and never reused while it is held."""
    plain = type(tensor) in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested
    return StorageWeakRef(tensor.untyped_storage()) if plain and not tensor._is_zerotensor() else None


def is_storage_of(storage: Any, tensor: Tensor) -> bool:
    return bool(getattr(storage, "_untyped_storage", storage)._cdata == memory_of(tensor)[0])


def memory_of(tensor: Tensor) -> tuple[int, int]:
    """A number for the memory that the tensor keeps alive, and its bytes. A view keeps all that it is a view of."""
    try:
        if type(tensor) in _PLAIN:
            storage = tensor.untyped_storage()
            return storage._cdata, max(storage.nbytes(), tensor.numel())  # an expanded tensor grows when it is copied
    except RuntimeError:  # it is sparse, or its memory is another library's
        pass
    return id(tensor), tensor.numel() * tensor.element_size()


def named_arguments(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**{argument.name: value for argument, value in zip(op._schema.arguments, args)}, **kwargs}


def has_kernel(op: Op) -> bool:
    return bool(_C._dispatch_has_kernel(op.name()))


def written_arguments(op: Op) -> list[str]:
    written = [a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    # These kernels update running statistics that their schemas do not declare.
    if op.overloadpacket.__name__ in ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"):
        written += ["running_mean", "running_var"]
    return written


def optimizer_shell(optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]], state: Any) -> Any:
    """The same algorithm on other parameters and state, without the user's hooks or a scheduler's wrapper."""
    shell = object.__new__(type(optimizer))
    vars(shell).update(vars(optimizer), param_groups=groups, state=state)
    vars(shell).update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    for name in ("step", "found_inf", "grad_scale"):
        vars(shell).pop(name, None)
    return shell


def parts_of_fetcher(fetcher: Any) -> tuple[Any, Any, Any]:
    """Its data set, its collate function, and whether it takes a list of indices. This never raises."""
    field = vars(fetcher).get
    return field("dataset"), field("collate_fn"), field("auto_collation")


def modules_running(frame: FrameType | None, stop_at: frozenset[int]) -> Iterator[nn.Module]:
    """Innermost first."""
    while frame is not None and id(frame.f_code) not in stop_at:
        if frame.f_code is MODULE_CALL_CODE:
            yield frame.f_locals["self"]
        frame = frame.f_back
