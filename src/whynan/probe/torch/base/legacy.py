"""What the oldest releases of PyTorch 2 show only to ctypes."""

from __future__ import annotations

import ctypes
import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...core.base.patcher import Patcher

_C: Any = torch._C
_WORD = ctypes.sizeof(ctypes.c_void_p)


def read_node_number(node: Any) -> int:
    """2.0 numbers its nodes too, and shows Python none of the numbers.

    Both kinds of Python node end in a smart pointer, two words long, to the C++ node. That begins with its virtual
    table and a weak pointer to itself, and then comes the number. The caller keeps the node's tensor alive.
    """
    size = (_C._FunctionBase if isinstance(node, _C._FunctionBase) else type(node)).__basicsize__
    address = ctypes.c_size_t.from_address(id(node) + size - 2 * _WORD).value
    return ctypes.c_uint64.from_address(address + 3 * _WORD).value


# Where a type keeps its sequence methods, and those their `sq_item`, in words. And that slot's public number.
_SEQUENCE_METHODS_AT, _ITEM_AT, _ITEM_SLOT = 13, 3, 44


def _modes_see_indexing(with_modes: Any) -> bool:
    class Answering(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self

    tensor = torch.empty(1, device="cpu")
    with with_modes(), Answering() as mode:
        return bool(tensor[0] is mode)


def show_indexing_to_modes(patcher: Patcher, with_modes: Any, never_compile: Any) -> None:
    """In older releases `x[0]` and `x[mask]` pass every function mode by, which would leave gaps in the tape."""
    if _modes_see_indexing(with_modes):
        return
    original, has_mode, plain = Tensor.__getitem__, _C._is_torch_function_mode_enabled, (Tensor, torch.nn.Parameter)

    @functools.wraps(original)
    def getitem(tensor: Tensor, index: Any) -> Any:
        if has_mode() and type(tensor) in plain:
            return torch.overrides.handle_torch_function(getitem, (tensor,), tensor, index)
        return original(tensor, index)

    def keep_from_being_sequence(kind: type[Tensor]) -> None:
        """Python makes one of any class with such a method, and `torch.tensor([loss])` would ask for its length."""
        if inspect.getattr_static(kind, "__getitem__") is getitem:
            _clear_item_slot(kind)
        for subclass in kind.__subclasses__():
            keep_from_being_sequence(subclass)

    def init_subclass(kind: Any, /, **options: Any) -> None:
        super(Tensor, kind).__init_subclass__(**options)
        keep_from_being_sequence(kind)

    never_compile(getitem)
    was_sequence = _item_slot(Tensor) is not None
    patcher.replace(Tensor, "__getitem__", getitem)
    if not was_sequence:
        patcher.replace(Tensor, "__init_subclass__", classmethod(init_subclass))
        keep_from_being_sequence(Tensor)


def _item_slot(kind: type) -> int | None:
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
    address: int | None = get_slot(kind, _ITEM_SLOT)
    return address


def _clear_item_slot(kind: type) -> None:
    methods = ctypes.c_size_t.from_address(id(kind) + _SEQUENCE_METHODS_AT * _WORD).value
    slot = ctypes.c_void_p.from_address(methods + _ITEM_AT * _WORD)
    if slot.value == _item_slot(kind):
        slot.value = None
