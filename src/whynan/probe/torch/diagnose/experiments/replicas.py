"""One process with several devices: the step on one of them, and the copies between them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import comm
from torch.overrides import TorchFunctionMode

from ....core.base.errors import NotRun
from ....core.replay.results import OpCheck
from ....core.trace.graph import Op
from ...base import devices, internals
from ...base.mismatches import mismatch_of
from ...base.op_traits import writes_in_place
from ...replay.intervention import Intervention, Running

_TRIES = 10


class OnOneDevice(Intervention, TorchFunctionMode):
    prepares_batch = True

    def __init__(self, home: torch.device) -> None:
        TorchFunctionMode.__init__(self)
        self.function_mode = self
        self._home = home

    def begin(self, run: Running) -> None:
        super().begin(run)
        for module in run.world.modules:
            if isinstance(module, nn.DataParallel):
                module.device_ids = module.device_ids[:1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "function"), dict(kwargs or {})
        if (name.startswith(("__get", "__set__")) and name != "__getitem__") or writes_in_place(name, kwargs):
            return func(*args, **kwargs)
        if name in ("cuda", "xpu"):
            return self._at_home(args[0])
        if name == "to" and len(args) > 1 and type(args[1]) in (str, int):
            args = (args[0], self._home, *args[2:])
        if kwargs.get("device") is not None:
            kwargs["device"] = self._home
        args, kwargs = internals.tree_map(self._at_home, (args, kwargs))
        return func(*args, **kwargs)

    def _at_home(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return self._home
        if not isinstance(value, Tensor) or value.device == self._home or (value.is_cpu and not value.dim()):
            return value
        return value.cpu().to(self._home)  # by way of the host, not over the link in question


def copy_visibly(undo: contextlib.ExitStack) -> None:
    """nn.DataParallel moves weights and gradients through NCCL, where a trace would see only empty tensors."""

    def broadcast(tensors: list[Tensor], places: list[int], buffer_size: int = 0) -> list[list[Tensor]]:
        return [[t.detach().to(torch.device(t.device.type, place)) for t in tensors] for place in places]

    def reduce(inputs: list[list[Tensor]], destination: int, buffer_size: int = 0) -> list[Any]:
        return [sum(part.to(torch.device(part.device.type, destination)) for part in parts) for parts in zip(*inputs)]

    for name, visible in (("broadcast_coalesced", broadcast), ("reduce_add_coalesced", reduce)):
        undo.callback(setattr, comm, name, getattr(comm, name))
        setattr(comm, name, visible)


def try_links(names: list[str], like: Op) -> OpCheck:
    known = torch.linspace(1, 2, max(like.outputs[0].size, 1), device=devices.CPU)
    tries = 0
    try:
        for source, target in itertools.permutations(map(torch.device, names), 2):
            found = [mismatch_of(arrived, known) for _ in range(_TRIES) for arrived in _copies(known, source, target)]
            wrong = [mismatch for mismatch in found if mismatch]
            tries += len(found)
            if wrong:
                detail = f"from {source} to {target}, {wrong[0].count:,} of {wrong[0].total:,} known values changed"
                return OpCheck(replace(like, device=str(target)), len(found), len(wrong), None, detail)
    except RuntimeError as error:
        raise NotRun(str(error).splitlines()[0][:200]) from None
    return OpCheck(like, tries, 0, None, f"known values arrived intact {tries} times")


def _copies(known: Tensor, source: torch.device, target: torch.device) -> Iterator[Tensor]:
    sent = known.to(source)
    yield sent.to(target)
    if source.type == target.type == "cuda":
        yield comm.broadcast(sent, [source, target])[1]
