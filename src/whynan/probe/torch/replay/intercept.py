"""See, and change, each kernel call of a replay."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, Dict, Tuple

import torch
from torch import Tensor

from ...core.base.errors import NotRun
from ..base import compat, engines, global_state, internals
from .sandbox import preserve_values
from .sharding import SplitModel

Run = Callable[[Any, Tuple[Any, ...], Dict[str, Any]], Any]
# Called with the rest of the chain, then the op and its arguments.
OpHook = Callable[[Run, Any, Tuple[Any, ...], Dict[str, Any]], Any]


def run_op(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


def name_of(op: Any) -> str:
    name = str(op.overloadpacket.__name__).strip("_")
    if name.startswith("scaled_dot_product"):
        return "scaled_dot_product_attention" + "_backward" * name.endswith("backward")
    return name


def tensors_of(tree: Any) -> list[Tensor]:
    return [leaf for leaf in compat.tree_leaves(tree) if isinstance(leaf, Tensor)]


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    names = internals.written_arguments(op)
    if not names:
        return []
    named = internals.named_arguments(op, args, kwargs)
    if "running_mean" in names and not named.get("training"):
        return []
    return tensors_of([named.get(name) for name in names])


def draws_random(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    is_tagged = torch.Tag.nondeterministic_seeded in op.tags
    # Attention and recurrent kernels carry the tag even when their dropout is off, and in 2.0 not even when it is on.
    if "attention" in name_of(op) or "rnn" in name_of(op):
        named = internals.named_arguments(op, args, kwargs)
        has_dropout = bool(named.get("dropout_p") or named.get("dropout"))
        return has_dropout and (is_tagged or not name_of(op).endswith("backward"))
    return is_tagged


def only_reshapes(op: Any) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags or name_of(op) in ("unsafe_view", "unsafe_split")


class Interceptor(internals.DispatchMode):
    """Runs the hooks, keeps to the deadline, and undoes writes to memory that the replay did not allocate."""

    def __init__(
        self, hooks: Sequence[OpHook], deadline: float, undo: contextlib.ExitStack, split: SplitModel | None = None
    ) -> None:
        super().__init__()
        self._split = split
        self._run: Run = partial(split.run_op, run_op) if split else run_op
        for hook in reversed(hooks):
            self._run = partial(hook, self._run)
        self._deadline = deadline
        self._undo = undo
        self._own: set[Any] = set()
        self._postponed: BaseException | None = None
        self._thread = threading.get_ident()
        self.written: list[Tensor] = []
        self.ops_begun = 0
        self.met_collective = False

    def adopt(self, tensor: Tensor) -> None:
        self._own.add(internals.storage_of(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, internals.Op) or func.namespace == "profiler" or compat.tensors_are_fake(args):
            return func(*args, **kwargs)
        if engines.wraps_local_tensors(types):  # they come back as ops on this rank's parts, and as collectives
            return NotImplemented
        is_exchange = self._split is not None and func.namespace == engines.FUNCTIONAL_COLLECTIVES
        if is_exchange and name_of(func) in ("wait_tensor", "wrap_tensor_autograd"):
            return func(*args, **kwargs)
        self.ops_begun += 1
        if "c10d" in func.namespace and not is_exchange:
            self.met_collective = True
            raise NotRun("the step communicates with other processes")
        with internals.no_function_modes():
            if self._split is not None:
                self._split.check_operands(tensors_of((args, kwargs)))
            for tensor in written_by(func, args, kwargs):
                if internals.storage_of(tensor) not in self._own:
                    self.written.append(tensor)
                    preserve_values(tensor, self._undo)
            if kwargs.get("generator") is not None:
                self._undo.callback(
                    global_state.set_random_state, global_state.own_generator_state(kwargs["generator"])
                )
            result = self._run_hooks(func, args, kwargs)
            given = {internals.storage_of(tensor) for tensor in tensors_of((args, kwargs))}
            self._own.update({internals.storage_of(tensor) for tensor in tensors_of(result)} - given)
        return result

    def _run_hooks(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            if self._postponed is None:
                if time.monotonic() > self._deadline:
                    raise NotRun("the time budget ran out")
                return self._run(func, args, kwargs)
        except BaseException as error:
            # An exception that unwinds an out-of-tree device's autograd thread can abort the process.
            # One that ends a replica's thread is lost.
            if not internals.in_backward() and threading.get_ident() == self._thread:
                raise
            self._postponed = error
        if "c10d" in func.namespace:  # the other ranks have not agreed to it
            raise self._postponed
        return func(*args, **kwargs)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self._postponed is not None and threading.get_ident() == self._thread:
            postponed, self._postponed = self._postponed, None
            raise postponed
