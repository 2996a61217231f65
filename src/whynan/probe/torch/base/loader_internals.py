"""The private API of PyTorch's DataLoader."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

from torch.utils.data import _utils, dataloader

Pass = dataloader._BaseDataLoaderIter
StreamFetcher = _utils.fetch._IterableDatasetFetcher
DATASET, COLLATE = "_dataset", "_collate_fn"


class Layout(NamedTuple):
    is_stream: bool
    is_batched: bool
    workers: int
    worker_init: Any


def layout_of(loading: Any) -> Layout:
    is_stream = loading._dataset_kind == dataloader._DatasetKind.Iterable
    return Layout(is_stream, loading._auto_collation, loading._num_workers, getattr(loading, "_worker_init_fn", None))


def next_task(loading: Any) -> int:
    """The number under which the next indices go to a worker. Always 0 without workers."""
    return int(getattr(loading, "_send_idx", 0))


def undelivered_tasks(loading: Any) -> Container[int]:
    return getattr(loading, "_task_info", ())


def pose_as_only_worker(dataset: Any) -> None:
    _utils.worker._worker_info = _utils.worker.WorkerInfo(id=0, num_workers=1, seed=0, dataset=dataset)


def wrap_stream(fetcher: Any, wrapper: type) -> None:
    if type(fetcher.dataset_iter) is not wrapper:
        fetcher.dataset_iter = wrapper(fetcher.dataset_iter)
