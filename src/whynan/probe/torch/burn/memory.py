"""Burn checks that only store and move values, and how much room a device has."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Callable

import torch
from torch import Tensor

from ...core.base.errors import NotRun
from ...core.burn.schedule import MEMORY_PATTERNS, Mismatch, Setup, in_mebibytes, is_out_of_memory
from ..base import devices
from ..base.devices import free_bytes
from ..base.mismatches import mismatch_of

_SMALL_BYTES = 16 << 20
_BLOCK_BYTES = 128 << 20
_SHARE_OF_FREE = 0.9
# float32 holds every whole number up to here.
_COPY_VALUES = 1 << 24


@lru_cache(maxsize=None)
def is_large(device: torch.device) -> bool:
    """Asked once, so that a check keeps its size."""
    return (free_bytes(device) or 0) >= 1 << 30


def mismatch_on_device(actual: Tensor, expected: Tensor) -> Mismatch | None:
    """For results too large to fetch each time."""
    if not (actual != expected).any():
        return None
    return mismatch_of(actual, expected) or Mismatch.fleeting(actual.numel())


def patterns(device: torch.device) -> Setup:
    free = free_bytes(device)
    block_bytes = _BLOCK_BYTES if is_large(device) else _SMALL_BYTES // 4
    noise = _noise(block_bytes // 4).to(device)
    # Three blocks' worth stays free, for the expected values and the comparison.
    blocks = _allocate(noise, (int(free * _SHARE_OF_FREE) if free else _SMALL_BYTES + 3 * block_bytes) // block_bytes)
    del blocks[-3:]
    if not blocks:
        raise NotRun("out of memory")
    fills = [torch.tensor([word - (word >> 31 << 32)], dtype=torch.int32).to(device) for word in MEMORY_PATTERNS]
    contents: list[Callable[[int], Tensor]] = [*map(_same_in_each_block, fills)]
    # Noise that differs from block to block shows a write that lands at another address.
    contents.append(lambda number: noise.bitwise_xor(noise.new_full((1,), number)))
    contents.append(lambda number: noise.bitwise_xor(noise.new_full((1,), ~number)))

    def attempt() -> Mismatch | None:
        for content_of in contents:
            for number, block in enumerate(blocks):
                block.copy_(content_of(number))
            # Only now, when the caches have long dropped the first blocks.
            for number, block in enumerate(blocks):
                mismatch = mismatch_on_device(block, content_of(number))
                if mismatch:
                    return mismatch
        return None

    return Setup(in_mebibytes(len(blocks) * block_bytes), attempt)


def _same_in_each_block(word: Tensor) -> Callable[[int], Tensor]:
    return lambda number: word


@lru_cache(maxsize=None)
def _noise(words: int) -> Tensor:
    return torch.randint(-(2**31), 2**31 - 1, (words,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))


def _allocate(like: Tensor, most: int) -> list[Tensor]:
    blocks: list[Tensor] = []
    try:
        while len(blocks) < most:
            blocks.append(torch.empty_like(like))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    return blocks


def copy(source: torch.device, target: torch.device, pinned: bool = False) -> Setup:
    """Each side makes the values itself, so that only one direction is on trial."""
    count = _COPY_VALUES if is_large(source) or is_large(target) else _COPY_VALUES >> 6
    sent, expected = (torch.arange(count, dtype=torch.int32, device=place).float() for place in (source, target))
    arrived = torch.empty_like(expected)
    if pinned:
        sent, arrived = (tensor if tensor.is_cuda else tensor.pin_memory() for tensor in (sent, arrived))

    def attempt() -> Mismatch | None:
        arrived.fill_(math.nan)  # or an earlier copy would pass for one that moved nothing
        arrived.copy_(sent, non_blocking=pinned)
        devices.synchronize(source)
        devices.synchronize(target)
        return mismatch_on_device(arrived, expected)

    return Setup(in_mebibytes(count * 4), attempt)
