"""PyTorch's private API, as it stands from 1.9 to 1.13."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ...core.base.locations import Locator, Where

_C: Any = torch._C
_LOCATOR = Locator(os.path.dirname(torch.__file__))
# As it is before the probe wraps it.
save = torch.save
_NOT_COMPUTATION = frozenset({
    "tensor", "from_numpy", "size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "data_ptr",
    "storage", "storage_offset", "storage_type", "get_device", "as_subclass", "backward", "result_type",
})  # fmt: skip
_BINARY = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OTHER_OPERATORS = ("neg", "abs", "invert", "setitem", "eq", "ne", "lt", "le", "gt", "ge", "bool", "float")
_OPERATORS = [f"__{name}__" for name in (*_OTHER_OPERATORS, *(way + op for op in _BINARY for way in ("", "r", "i")))]
_AUTOCAST = [
    (getattr(torch, f"{verb}_autocast_{setting}"), getattr(torch, f"set_autocast_{setting}"))
    for verb, setting in (("is", "enabled"), ("is", "cpu_enabled"), ("get", "gpu_dtype"), ("get", "cpu_dtype"))
    if hasattr(torch, f"{verb}_autocast_{setting}")
]
# Offsets in words, the same in every CPython that PyTorch 1 runs on, and the slot's number in the stable ABI.
_TP_AS_SEQUENCE, _SQ_ITEM, _SQ_ITEM_ID = 13, 3, 44
_COLLECTIVES = ("allreduce", "allgather", "alltoall", "broadcast", "reduce", "gather", "scatter", "send", "recv",
                "barrier", "monitored_barrier")  # fmt: skip


def native_functions() -> Iterator[tuple[Any, str, Any]]:
    """Each name under which Python reaches a kernel. The Python functions around them stay as TorchScript needs."""
    kernels = {getattr(_C._VariableFunctions, name) for name in dir(_C._VariableFunctions) if name[:2] != "__"}
    extensions = (_C._nn, _C._linalg, _C._fft, _C._special)
    kernels.update(value for module in extensions for name, value in vars(module).items() if name[0] != "_")
    aliases = (torch, nn.functional, torch.linalg, torch.fft, torch.special)
    found = [(owner, name, value) for owner in (*aliases, *extensions) for name, value in vars(owner).items()]
    found += [(torch._VF, name, getattr(torch._VF, name)) for name in dir(_C._VariableFunctions)]
    for owner, name, value in found:
        if isinstance(value, BuiltinFunctionType) and value in kernels and _computes(name):
            yield owner, name, value


def tensor_methods() -> list[str]:
    methods = [name for name, value in vars(_C._TensorBase).items() if callable(value) and name[0] != "_"]
    return [name for name in (*methods, *_OPERATORS) if hasattr(Tensor, name) and _computes(name)]


def _computes(name: str) -> bool:
    return name not in _NOT_COMPUTATION and not name.startswith(("is_", "has_", "_has_", "_foreach", "_amp"))


def keep_from_being_sequence(kind: Any) -> None:
    """A `__getitem__` in Python fills CPython's `sq_item` slot, and PyTorch then reads `x[index]` as `x[(*index,)]`."""
    if kind.__getitem__ is Tensor.__getitem__:
        word = ctypes.sizeof(ctypes.c_void_p)
        get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
            ("PyType_GetSlot", ctypes.pythonapi)
        )
        sequence_methods = ctypes.c_size_t.from_address(id(kind) + _TP_AS_SEQUENCE * word).value
        slot = ctypes.c_void_p.from_address(sequence_methods + _SQ_ITEM * word)
        if slot.value != get_slot(kind, _SQ_ITEM_ID):
            raise RuntimeError("this Python lays out its types in an unknown way")
        slot.value = None
    for subclass in kind.__subclasses__():
        keep_from_being_sequence(subclass)


def introduce_to_compilers(wrapper: Any, native: Any) -> None:
    """TorchScript knows a native function by its identity, and so does torch.fx unless it names its module."""
    builtins = sys.modules["torch.jit._builtins"]
    op = builtins._find_builtin(native)
    if op is not None:
        builtins._register_builtin(wrapper, op)
    native.__module__ = native.__module__ or "torch"


def function_apply() -> Any:
    return vars(_C._FunctionBase)["apply"]


def collectives() -> list[tuple[type, str]]:
    group = getattr(torch.distributed, "ProcessGroup", None)
    kinds = (group, *group.__subclasses__()) if group else ()
    return [(kind, name) for kind in kinds for name in vars(kind) if name.lstrip("_").startswith(_COLLECTIVES)]


def is_being_compiled() -> bool:
    is_capturing = getattr(torch.cuda, "is_current_stream_capturing", bool)
    return bool(_C._get_tracing_state() or (torch.cuda.is_initialized() and is_capturing()))


def where_called(stop_at: Any = None) -> Where:
    return _LOCATOR.locate(sys._getframe(1), (id(stop_at.__code__),) if stop_at else ())


def version_of(tensor: Tensor) -> int:
    with contextlib.suppress(RuntimeError):  # inference tensors count no writes
        return int(tensor._version)
    return 0


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def dense_part(tensor: Tensor) -> Tensor:
    return tensor._values() if tensor.is_sparse else tensor


def buffers_of(module: nn.Module) -> Any:
    return module._buffers


def parameters_of(module: nn.Module) -> Any:
    return module._parameters


def hooks_outside(modules: list[nn.Module]) -> list[Any]:
    """Those for all modules, and those on the weights."""
    shared = [table for name, table in vars(nn.modules.module).items() if name.startswith("_global_")]
    return [*shared, *(weight._backward_hooks for module in modules for weight in module.parameters(recurse=False))]


def tracks_batch_statistics(module: nn.Module) -> bool:
    return module.training and isinstance(module, nn.modules.batchnorm._NormBase)


def scale_of(scaler: Any) -> Any:
    return scaler._scale


def autocast_now() -> list[Any]:
    return [read() for read, _ in _AUTOCAST]


def set_autocast(settings: list[Any], is_allowed: bool = True) -> None:
    for (_, write), setting in zip(_AUTOCAST, settings):
        write(is_allowed if setting is True else setting)


def nodes_behind(tensors: Iterable[Tensor], stop_at: Iterable[Any] = ()) -> list[Any]:
    seen, found = {None, *stop_at}, []
    unvisited: list[Any] = [tensor.grad_fn for tensor in tensors]
    while unvisited:
        node = unvisited.pop()
        if node not in seen:
            seen.add(node)
            found.append(node)
            unvisited += [earlier for earlier, _ in node.next_functions]
    return found


def leaves_behind(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [node.variable for node in nodes_behind(tensors) if type(node).__name__ == "AccumulateGrad"]
