"""The burn check that needs several processes: an all-reduce of known values, under torchrun or its like."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from ...core.base.errors import NotRun
from ...core.burn.schedule import Check, Mismatch, Setup, in_mebibytes
from ..base import distributed_internals
from ..base.mismatches import mismatch_of
from ..distributed.collective_check import known_values

_RUNS = 20
_TIMEOUT = timedelta(minutes=2)


def local_rank() -> int | None:
    """None unless a launcher started several of us."""
    is_one_of_many = int(os.environ.get("WORLD_SIZE", "1")) > 1 and "MASTER_ADDR" in os.environ
    return int(os.environ.get("LOCAL_RANK", "0")) if is_one_of_many else None


@contextlib.contextmanager
def checks_with_other_ranks(device: torch.device) -> Iterator[list[Check]]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        dist.init_process_group(distributed_internals.usual_backend(device.type), timeout=_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise NotRun(f"The ranks could not connect: {str(error).splitlines()[0][:200]}") from None
    name, here = f"all-reduce over {dist.get_world_size()} ranks", (str(device),)
    # Transports change with the size of the message. All ranks must agree on it, whatever memory each has free.
    sizes = {"small": 1 << 10, "large": 1 << 24 if device.type == "cuda" else 1 << 20}
    yield [
        Check("link", f"{label} {name}", here, partial(_all_reduce, device, size), runs_in_step=_RUNS)
        for label, size in sizes.items()
    ]
    # A launcher ends every rank when the first one fails.
    with contextlib.suppress(RuntimeError):
        dist.barrier()
        dist.destroy_process_group()


def _all_reduce(device: torch.device, count: int) -> Setup:
    share, total = known_values(torch.empty(count, device=device), None)

    def attempt() -> Mismatch | None:
        merged = share.clone()
        dist.all_reduce(merged)
        return mismatch_of(merged, total)

    return Setup(in_mebibytes(count * 4) if count >> 18 else f"{count * 4:,} bytes", attempt)
