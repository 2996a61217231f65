"""A model's NaN that leaves for NumPy or Python, and comes back looking like data. The tape sees only both ends."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..base import measure
from .calls import NUMBER_TAKEN, Call, Held, with_ancestors

# Two tensors that hold only NaN, 0 and 1 can be equal by chance.
_TELLING_VALUES, _MOST_COMPARED = 4, 4096


class Departure(NamedTuple):
    """A bad result outside the graph, which a model made of sound inputs."""

    call: Call
    slot: int
    values: Tensor


class Detours:
    def __init__(self, recorded: list[Call], from_models: dict[int, int]) -> None:
        self._recorded, self._from_models = recorded, from_models
        self._bad_data: dict[Held, bool] = {}

    @cached_property
    def _departures(self) -> list[Departure]:
        found: list[Departure] = []
        explained: set[int] = set()
        for call in self._recorded:
            bad = [
                Departure(call, slot, result.tensor)
                for slot, result in call.results.items()
                if self._from_models.get(result.memory, math.inf) <= call.order and _is_plain_and_bad(result.tensor)
            ]
            inputs = (held for each in with_ancestors([call]) for held in each.held) if bad else ()
            if any(held.memory in explained or self._is_bad_data(held) for held in inputs):
                explained.update(call.results[each.slot].memory for each in bad)
            else:
                found += bad
        return found

    def _is_bad_data(self, held: Held) -> bool:
        if held not in self._bad_data:
            self._bad_data[held] = held.memory not in self._from_models and _is_more_than_masked(held.tensor)
        return self._bad_data[held]

    def twin_of(self, held: Held, before: int) -> Departure | None:
        """One with the very values of this input, so that a replay can make it again."""
        return next((each for each in self._before(held, before) if _is_copy(held.tensor, each.values)), None)

    def source_of(self, held: Held, maker: Call | None, before: int) -> Call | None:
        """The call whose result this bad input may have been made of. A metric that is NaN is no reason to think so."""
        is_of_numbers = maker is not None and any(type(part) in (list, tuple, float) for part in maker.template[0])
        for call, _, values in self._before(held, before):
            if call.name == NUMBER_TAKEN:
                fits = is_of_numbers
            else:
                is_output = call.opaque or any(link.call is not None and link.call.opaque for link in call.links)
                fits = is_output and _is_more_than_masked(values) and _is_more_than_masked(held.tensor)
            if fits or (values.dim() and _bad_rows(values) == _bad_rows(held.tensor)):
                return call
        return None

    def number_taken(self, before: int) -> Call | None:
        """The latest call that turned a model's bad scalar into a Python number."""
        if not any(call.name == NUMBER_TAKEN for call in self._recorded):
            return None
        calls = (each.call for each in reversed(self._departures))
        return next((call for call in calls if call.name == NUMBER_TAKEN and call.order < before), None)

    def _before(self, held: Held, order: int) -> list[Departure]:
        earlier = [each for each in self._departures if each.call.order < order]
        return earlier if earlier and _is_plain_and_bad(held.tensor) else []


def _is_plain_and_bad(tensor: Tensor) -> bool:
    return measure.floats_of(tensor) is tensor and not measure.is_finite(tensor)


def _is_more_than_masked(tensor: Tensor) -> bool:
    return _is_plain_and_bad(tensor) and bool((tensor.isnan() | (tensor == math.inf)).any())


def _is_copy(tensor: Tensor, original: Tensor) -> bool:
    if (tensor.shape, tensor.dtype, tensor.device) != (original.shape, original.dtype, original.device):
        return False
    is_equal = tensor.is_floating_point() and bool(((tensor == original) | (tensor.isnan() & original.isnan())).all())
    return is_equal and len(tensor[tensor.isfinite()][:_MOST_COMPARED].cpu().double().unique()) >= _TELLING_VALUES


def _bad_rows(tensor: Tensor) -> list[bool]:
    rows = torch.atleast_1d(tensor.detach())
    return list(rows.isfinite().logical_not().reshape(len(rows), -1).any(1).tolist())
