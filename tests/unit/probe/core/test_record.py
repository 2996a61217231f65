"""The parts of the core that need no framework."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whynan.probe.core.base import evidence
from whynan.probe.core.record.history import History, Reading


def history_of(losses, gradients=None, weights=None):
    history = History()
    for step, loss in enumerate(losses):
        history.add(Reading(step, loss, (gradients or losses)[step], weights[step] if weights else 1.0, None))
    return history


@pytest.mark.parametrize(("seconds_taken", "due"), [(0.003, 1002), (0.02, 1008), (5, 1024)])
def test_ranks_that_wrote_a_moment_apart_write_together_next(seconds_taken, due):
    assert [now + evidence.seconds_to_next_write(seconds_taken, now) for now in (1000.25, 1001.5)] == [due, due]


def test_history_is_bounded_and_spans_the_run():
    steps = [reading.step for reading in history_of([1.0] * 100_000).readings()]
    assert len(steps) <= 600
    assert (steps[0], steps[-1]) == (0, 99_999)
    assert steps == sorted(set(steps))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.floats(1e-9, 1.0), max_size=300), st.floats(1e-3, 1e6))
def test_loss_that_never_passes_its_start_is_not_divergence(shares, start):
    losses = [start, *(start * share for share in shares), math.nan]
    assert not history_of(losses).growth(len(losses) - 1).is_divergence(at_singularity=False)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(1, 3000), st.integers(2, 30))
def test_blow_up_is_divergence_however_long_the_calm_before_it(calm, rising):
    losses = [1.0] * calm + [10 ** (20 * (step + 1) / rising) for step in range(rising)] + [math.inf]
    assert history_of(losses).growth(len(losses) - 1).is_divergence(at_singularity=True)
