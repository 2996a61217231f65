"""Name each tensor of a sharded model as its unsharded state dict does, and cut a rank's share into rectangles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ..base import distributed_internals, internals, shard_internals
from ..base.shard_internals import Block, Member, Span


class Share(NamedTuple):
    name: str
    # The script's tensor that holds this rank's values, and their place in the whole.
    holder: Tensor
    place: Span | Block
    # What an optimizer knows it by, if that is not the holder. Its slots hold this share alone.
    view: Tensor | None = None
    # A tied weight has its optimizer state under its first name.
    is_first_name: bool = True


def modules_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """With the prefix of their members' names, which shows no wrapper."""
    yield prefix, module
    inner = distributed_internals.wrapped_by(module)
    for name, child in internals.members_of(module)[0].items():
        if child is not None:
            is_wrapped = child is inner or name in shard_internals.WRAPPED
            yield from modules_in(child, prefix if is_wrapped else f"{prefix}{name}.")


def shares_of(model: nn.Module, masters: dict[int, tuple[Tensor, Span]]) -> list[Share]:
    modules = list(modules_in(model))
    held: dict[int, dict[str, Share]] = {id(module): {} for _, module in modules}

    def add(members: Sequence[Member], share: Share) -> None:
        for module, name in members:
            held.get(module, {}).setdefault(name, share)

    for _, module in modules:  # the engines first, since amid a step a module may hold a gathered weight
        for flat, view, members, span in shard_internals.flat_spans(module):
            add(members, Share("", flat, span, view))
        for shard, members in shard_internals.fsdp2_shards(module):
            add(members, Share("", shard, shard_internals.place_of(shard)))
    for _, module in modules:
        _, parameters, buffers = internals.members_of(module)
        unsaved = {shard_internals.FLAT_NAME, *shard_internals.unsaved_buffers(module)}
        for name, tensor in (*parameters.items(), *buffers.items()):
            if tensor is not None and name not in unsaved and not nn.parameter.is_lazy(tensor):
                holder, place = masters.get(id(tensor)) or (tensor, shard_internals.place_of(tensor))
                add([(id(module), name)], Share("", holder, place))
    shares, seen = [], set()
    for prefix, module in modules:
        for name, share in held[id(module)].items():
            # A flat tensor holds many weights, and has one span for each.
            key = id(share.holder), isinstance(share.place, Span) and id(share.place)
            shares.append(share._replace(name=prefix + name, is_first_name=key not in seen))
            seen.add(key)
    return shares


def cut(values: Tensor, place: Span | Block) -> Iterator[tuple[Sequence[int], Tensor]]:
    """Views of what a rank holds, each with its offsets in the whole."""
    if isinstance(place, Block):
        if not place.is_spare and (values.numel() or not math.prod(place.shape)):
            yield place.offsets, values
        return
    at = place.at
    for offsets, sizes in rectangles(tuple(place.shape), place.start, place.start + place.length):
        yield offsets, values.view(-1)[at : at + math.prod(sizes)].view(sizes)
        at += math.prod(sizes)


def rectangles(shape: tuple[int, ...], start: int, end: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The offsets and sizes that cover a flat range, in order: the end of a row, whole rows, the start of a row."""
    if not shape and start < end:
        yield (), ()
    row = math.prod(shape[1:])
    while shape and start < end:
        index, within = divmod(start, row)
        rows = 0 if within else (end - start) // row
        if rows:
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            for offsets, sizes in rectangles(shape[1:], within, min(row, end - index * row)):
                yield (index, *offsets), (1, *sizes)
            start = (index + 1) * row
