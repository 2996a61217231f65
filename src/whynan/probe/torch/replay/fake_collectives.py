"""Keep a replay from reaching the other ranks. It runs as if each of them held what this one holds."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor


def _all_reduce(tensor: Tensor, op: Any = None, group: Any = None) -> None:
    if op is None or op == dist.ReduceOp.SUM:
        tensor.mul_(dist.get_world_size(group))


def _all_gather(tensor_list: list[Tensor], tensor: Tensor, group: Any = None) -> None:
    for target in tensor_list:
        target.copy_(tensor)


def _all_gather_into_tensor(output_tensor: Tensor, input_tensor: Tensor, group: Any = None) -> None:
    output_tensor.view(dist.get_world_size(group), -1).copy_(input_tensor.reshape(1, -1))


def _reduce_scatter(output: Tensor, input_list: list[Tensor], op: Any = None, group: Any = None) -> None:
    _all_reduce(output.copy_(input_list[dist.get_rank(group)]), op, group)


def _barrier(group: Any = None, device_ids: Any = None) -> None:
    """Nobody else is coming."""


_STAND_INS: dict[str, Callable[..., None]] = {
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "all_gather_into_tensor": _all_gather_into_tensor,
    "all_gather_single": _all_gather_into_tensor,
    "reduce_scatter": _reduce_scatter,
    "barrier": _barrier,
}


def isolate(undo: contextlib.ExitStack, on_collective: Callable[[], None]) -> None:
    """Any other collective meets the replay's interceptor, which refuses it."""

    def alone(stand_in: Callable[..., None]) -> Callable[..., Any]:
        def collective(*args: Any, async_op: bool = False, **kwargs: Any) -> Any:
            on_collective()
            with torch.no_grad():
                stand_in(*args[: stand_in.__code__.co_argcount], **kwargs)
            done: torch.futures.Future[None] = torch.futures.Future()
            done.set_result(None)
            return done if async_op else None

        return collective

    for name, stand_in in _STAND_INS.items():
        if hasattr(dist, name):
            undo.callback(setattr, dist, name, getattr(dist, name))
            setattr(dist, name, alone(stand_in))
