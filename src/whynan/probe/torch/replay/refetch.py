"""Fetch a bad batch again, recording each call, and put the data set back as it was."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch

from ...core.base.locations import Where
from ...core.replay.muting import muted
from ..base import global_state, internals, measure
from ..record.calls import Call
from ..record.dataloader import Fetch, Loaders, plain_tensors_in, state_of
from ..record.program import Program
from ..record.tape import Tape
from .intercept import Interceptor


def fetch_again(fetch: Fetch, before: int) -> tuple[Any, list[Call]]:
    """The batch or the error, and the calls made, with orders that lead up to `before`."""
    fetcher = internals.BatchFetcher(fetch.source.dataset(), fetch.is_batched, fetch.source.collate(), False)
    tape, present_state = Tape(lambda _: None), fetch.source.random_state()
    tape.on = True
    global_state.set_random_state(fetch.random_state)
    try:
        with contextlib.ExitStack() as undo:
            undo.enter_context(state_of((fetch.source.dataset(), fetch.source.collate())).preserved())
            undo.enter_context(muted())
            writes = Interceptor([], math.inf, undo)  # takes back what it writes to the set's tensors
            with torch.set_grad_enabled(fetch.grad_enabled), global_state.autocast_as(fetch.autocast), writes, tape:
                outcome = fetcher.fetch(fetch.indices)
    except Exception as error:
        outcome = error
    global_state.set_random_state(present_state)
    calls, now = tape.recent_calls.calls(), internals.LOCATOR.here()
    for order, call in enumerate(calls, before - len(calls)):
        call.order = order
        # A call with no frame of the user's inside the fetch belongs to the line that asked for the batch.
        call.where = Where(*(then if own == here else own for own, here, then in zip(call.where, now, fetch.where)))
    return outcome, calls


def repeat_failure(loaders: Loaders, error: BaseException, order: int) -> tuple[BaseException, list[Call]] | None:
    """If a fetch raised `error`: the same error from a recorded fetch, and the calls that led to it."""
    if loaders.failed is None or loaders.failed[1] != id(error):
        return None
    outcome, calls = fetch_again(loaders.failed[0], order)
    return (outcome, calls) if type(outcome) is type(error) else None


def follow_bad_batches(program: Program, earlier: list[Call]) -> None:
    """Extend the program into the data set's code, where that gives the same bad batch again."""
    for call in program.with_makers(program.calls):
        if isinstance(call.func, Fetch) and not all(measure.is_finite(held.tensor) for held in call.held):
            batch, calls = fetch_again(call.func, call.order)
            for new, held in zip(plain_tensors_in(batch), call.held):
                if measure.is_same(new, held.tensor):
                    held.stand_for(new)
            program.follow([call], [*earlier, *calls])
