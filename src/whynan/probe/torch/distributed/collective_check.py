"""Test the merging of gradients. Every rank runs the same collectives in the same order, whatever they show."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...core.base.errors import NotRun
from ...core.diagnose.facts import COLLECTIVE, COMM_HOOK, FINITE, NONFINITE, NOT_RUN, OWN_GRADIENTS, Experiment
from ..base import devices, distributed_internals, measure
from ..diagnose.recorded_step import TorchRecordedStep

_ROUNDS = 10
_MOST_VALUES = 1 << 22
# A compressing hook may lose detail, and may sum or average. It must not make this of values up to 1.
_ABSURD = 1e4


def test(recorded: TorchRecordedStep, own_norm: float | None) -> list[Experiment]:
    wrappers = [module for module in recorded.modules() if isinstance(module, nn.parallel.DistributedDataParallel)]
    try:
        with torch.no_grad():
            if wrappers:
                return list(_test_buckets(wrappers[0], _own_gradients(recorded, own_norm)))
            leaves = recorded.program.leaves
            count = min(sum(leaf.numel() for leaf in leaves), _MOST_VALUES)
            like = torch.empty(count, dtype=leaves[0].dtype, device=leaves[0].device)
            return [_tally(COLLECTIVE, lambda: _all_reduce_is_exact(like, None))]
    except RuntimeError as error:
        raise NotRun(f"it raised {type(error).__name__}: {error}".splitlines()[0][:200]) from None


def known_values(like: Tensor, group: Any) -> tuple[Tensor, Tensor]:
    """This rank's share, and the sum. Each value comes from one rank, so no dtype or order of adding rounds it."""
    places = torch.arange(like.numel(), device=devices.CPU)
    total = ((places % 127 + 1) / 128).to(like.dtype)
    return (total * (places % dist.get_world_size(group) == dist.get_rank(group))).to(like.device), total


def _all_reduce_is_exact(like: Tensor, group: Any) -> bool:
    share, total = known_values(like, group)
    dist.all_reduce(share, group=group)
    return torch.equal(share.cpu(), total)


def _tally(name: str, is_right: Callable[[], bool]) -> Experiment:
    wrong = sum(not is_right() for _ in range(_ROUNDS))
    return Experiment(name, NONFINITE if wrong else FINITE, f"known values were damaged in {wrong} of {_ROUNDS} rounds")


def _test_buckets(model: Any, own: dict[int, Tensor] | None) -> Iterator[Experiment]:
    group, hook = model.process_group, distributed_internals.comm_hook_name(model)
    largest = max((bucket.buffer() for bucket in distributed_internals.empty_buckets(model)), key=torch.numel)
    yield _tally(COLLECTIVE, lambda: _all_reduce_is_exact(largest, group))

    def fill_known(bucket: Any) -> None:
        bucket.buffer().copy_(known_values(bucket.buffer(), group)[0])

    def fill_own(bucket: Any) -> None:
        for parameter, gradient in zip(bucket.parameters(), bucket.gradients()):
            if own and id(parameter) in own:
                gradient.copy_(own[id(parameter)])

    def of_own(name: str, size: float, detail: str) -> Experiment:
        if size < float("inf") and own is None:
            return Experiment(name, NOT_RUN, "the gradients could not be made again")
        return Experiment(name, FINITE if size < float("inf") else NONFINITE, detail)

    if hook:
        yield _tally(COMM_HOOK, lambda: _largest_result(model, fill_known, through_hook=True) < _ABSURD)
    size = _largest_result(model, fill_own, through_hook=bool(hook))
    yield of_own(OWN_GRADIENTS, size, f"this step's gradients, through {hook or 'the all_reduce'}")
    if hook:
        size = _largest_result(model, fill_own, through_hook=False)
        yield of_own("without_hook", size, "this step's gradients, through a plain all_reduce")


def _largest_result(model: Any, fill: Callable[[Any], None], through_hook: bool) -> float:
    sizes = []
    for bucket in distributed_internals.empty_buckets(model):
        fill(bucket)
        if through_hook:
            result = distributed_internals.run_comm_hook(model, bucket).wait()
            result = result[0] if isinstance(result, list) else result
        else:
            result = bucket.buffer().div_(dist.get_world_size(model.process_group))
            dist.all_reduce(result, group=model.process_group)
        sizes.append(float(result.abs().max()) if measure.is_finite(result) else float("inf"))
    return max(sizes)


def _own_gradients(recorded: TorchRecordedStep, own_norm: float | None) -> dict[int, Tensor] | None:
    """From a replay, scaled to the size that was measured: a loss scale and accumulation are not replayed."""
    try:
        result = recorded.run()
    except NotRun:
        return None
    pairs = [
        (leaf, g) for leaf, g in zip(recorded.program.leaves, result.gradients) if g is not None and not g.is_sparse
    ]
    norm = measure.total(measure.read([], [gradient for _, gradient in pairs])[1])
    if not 0 < norm < float("inf"):
        return None
    return {id(leaf): gradient * ((own_norm or norm) / norm) for leaf, gradient in pairs}
