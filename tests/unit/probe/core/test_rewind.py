"""Blow-ups and their onsets in made-up histories, and the spacing of snapshots."""

import math
import random

import pytest

from whynan.probe.core.detect.instability import InstabilityDetector
from whynan.probe.core.diagnose import onset
from whynan.probe.core.record.plausibility import Usual
from whynan.probe.core.record.snapshots import least_needed
from whynan.probe.core.record.timeline import NEW_OPTIMIZER, Event, Moment, Norms, Timeline


def learning(step):
    return 0.1 + 2.2 * math.exp(-step / 20)


def first_rise(loss_at, objectives=1, seed=0):
    detector, noise = InstabilityDetector(), random.Random(seed)
    rises = (
        detector.add(step, step, loss_at(step) * noise.uniform(0.99, 1.01), step % objectives) for step in range(600)
    )
    return next(filter(None, rises), None)


@pytest.mark.parametrize(
    ("after", "is_beyond_doubt"),
    [
        (lambda since: 2.3, True),
        (lambda since: 1e6, True),
        (lambda since: 0.1 * 1.1**since, False),
        (lambda since: 1, False),
    ],
    ids=["chance", "vast", "climb", "plateau"],
)
def test_a_loss_that_stays_high_is_a_rise(after, is_beyond_doubt):
    rise = first_rise(lambda step: learning(step) if step < 200 else after(step - 200))
    assert (200 <= rise.step <= 220, rise.is_beyond_doubt) == (True, is_beyond_doubt)


@pytest.mark.parametrize(
    "loss_at",
    [
        learning,
        lambda step: learning(step) + 1e3 * (200 <= step < 225),
        lambda step: learning(step % 200),
        lambda step: math.sin(step / 30),
        lambda step: 1 + step / 50,
    ],
    ids=["learning", "spike", "new task", "policy", "never learned"],
)
def test_healthy_curves_are_no_rise(loss_at):
    assert first_rise(loss_at) is None


def test_adversaries_may_fall_back_to_chance():
    assert first_rise(lambda step: learning(step) if step < 200 else 2.3, objectives=2) is None


def timeline_of(loss=learning, norm=lambda step: 1.0, rate=lambda step: 0.1, buffer=lambda step: 1.0, events=()):
    timeline, keys = Timeline(), ("variance",)
    timeline.moments += (
        Moment(step, step, loss(step), norm(step), rate(step), buffers=Norms(keys, [buffer(step)]))
        for step in range(220)
    )
    timeline.events += events
    return timeline


def blowing_up(step):
    return learning(step) * 5.0 ** max(0, step - 203)


@pytest.mark.parametrize(
    ("history", "step", "trigger"),
    [
        ({"norm": lambda step: 500 if step in (100, 200) else 1}, 200, onset.BATCH),
        ({"rate": lambda step: 0.4 if step >= 200 else 0.01}, 200, onset.RATE_JUMP),
        ({"rate": lambda step: step / 1000}, 204, onset.WARM_UP),
        ({"rate": lambda step: (150 - step) / 1000}, 151, onset.NEGATIVE_RATE),
        ({"buffer": lambda step: 900 if step >= 170 else 1}, 170, onset.BUFFER),
        ({"events": [Event(50, NEW_OPTIMIZER), Event(198, NEW_OPTIMIZER)]}, 198, NEW_OPTIMIZER),
        ({"events": [Event(50, NEW_OPTIMIZER)]}, 204, onset.RATE),
    ],
)
def test_the_onset_and_its_trigger(history, step, trigger):
    found = onset.find(timeline_of(blowing_up, **history))
    assert (found.step, found.trigger) == (step, trigger)


def test_a_slow_climb_goes_back_to_the_huge_gradient_before_it():
    timeline = timeline_of(lambda step: 2.5 + max(0, step - 160) / 15, lambda step: 2e5 if step == 160 else 1)
    found = onset.find(timeline)
    assert (found.step, found.trigger) == (160, onset.BATCH)


def test_snapshots_are_dense_near_the_present_and_reach_far_back():
    kept = []
    for step in range(0, 100_000, 32):
        if len(kept) == 8:
            del kept[least_needed(kept, step)]
        kept.append(step)
    ages = [kept[-1] - step for step in kept]
    assert ages[0] > 1000 and sum(age <= 256 for age in ages) >= 3


@pytest.mark.parametrize(
    ("usual", "loss", "norm", "is_plausible"),
    [
        (Usual(2, 1), 20, 100, True),
        (Usual(2, 1), 3e14, 1, False),
        (Usual(2, 1), 2, 1e7, False),
        (Usual(1e-4, 1), -1, 1, True),
        (Usual(), 500, 1e4, True),
        (Usual(), 1e223, None, False),
        (Usual(), math.nan, None, False),
    ],
)
def test_what_is_plausible(usual, loss, norm, is_plausible):
    assert (usual.objection(loss, norm) is None) == is_plausible
