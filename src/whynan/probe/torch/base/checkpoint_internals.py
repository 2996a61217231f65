"""The index of a folder that `torch.distributed.checkpoint` reads. Its own writer needs collectives."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import torch


class Chunk(NamedTuple):
    """One `torch.save` in a rank's file. A value that is no tensor has no dtype."""

    # The keys that lead to it in a nested state dict.
    path: Sequence[Any]
    dtype: str | None
    shape: Sequence[int]
    offsets: Sequence[int]
    sizes: Sequence[int]
    at: int
    length: int


def write_index(values: dict[tuple[Any, ...], list[tuple[str, Chunk]]], file: BinaryIO) -> None:
    """By its path, each value's chunks, with the names of their files."""
    from torch.distributed.checkpoint import filesystem, metadata

    described: dict[str, Any] = {}
    stored = {}
    for path, chunks in values.items():
        key, first = _key_of(path), chunks[0][1]
        for name, chunk in chunks:
            index = metadata.MetadataIndex(key, chunk.offsets if chunk.dtype else None)
            stored[index] = filesystem._StorageInfo(name, chunk.at, chunk.length)
        if first.dtype is None:
            described[key] = metadata.BytesStorageMetadata()
            continue
        boxes = [metadata.ChunkStorageMetadata(torch.Size(c.offsets), torch.Size(c.sizes)) for _, c in chunks]
        properties = metadata.TensorProperties(getattr(torch, first.dtype))
        described[key] = metadata.TensorStorageMetadata(properties, torch.Size(first.shape), boxes)
    pickle.dump(metadata.Metadata(described, {_key_of(path): path for path in values}, stored), file)


def _key_of(path: Sequence[Any]) -> str:
    return ".".join(map(str, path))
