"""The table of docs/reference/run.md, with no framework."""

import math

import pytest

from whynan.probe.core.detect.harm import Action, HarmPolicy, Observation

OK, SKIP, HOLD, RETEST, REPORT = Action
OVERFLOW = Observation(1.0, math.inf, 1024.0, can_retest=True)


@pytest.mark.parametrize(
    ("seen", "action", "phase"),
    [
        (Observation(1.0, 2.0), OK, "backward"),
        (Observation(None, None, weights_finite=True), OK, "backward"),
        (Observation(math.nan, 0.0), REPORT, "forward"),
        (Observation(math.inf, math.inf, loss_scale=1024.0), REPORT, "forward"),
        (Observation(1.0, 2.0, weights_finite=False), REPORT, "update"),
        (Observation(1.0, 2.0, bad_buffer="running_var"), REPORT, "forward"),
        (Observation(1.0, math.nan), HOLD, "backward"),
        (Observation(1.0, math.nan, can_wait=False), REPORT, "backward"),
        (Observation(1.0, math.nan, weights_finite=True), SKIP, "backward"),
        (Observation(1.0, math.nan, weights_finite=False), REPORT, "backward"),
        (Observation(1.0, math.inf, loss_scale=1024.0, can_wait=False), SKIP, "backward"),
        (Observation(1.0, math.inf, loss_scale=1.0), REPORT, "backward"),
        (OVERFLOW, HOLD, "backward"),
    ],
)
def test_one_pass(seen, action, phase):
    assert HarmPolicy().after_backward(seen)[:2] == (action, phase)


def skips_until(action, scales, policy=None, **fields):
    policy = policy or HarmPolicy()
    for skips, scale in enumerate(scales):
        if policy.after_backward(OVERFLOW._replace(loss_scale=scale, **fields)).action is action:
            return skips
        policy.update_skipped()
    return None


def test_overflows_get_no_replay_while_the_scale_falls():
    assert skips_until(RETEST, (2.0**power for power in range(32, 0, -1))) is None
    assert skips_until(RETEST, (2.0**power for power in range(16, -5, -1))) == 16
    assert skips_until(RETEST, [1024.0] * 50) == 8


def test_scale_far_below_one_that_worked_is_retested():
    policy = HarmPolicy()
    policy.after_backward(Observation(1.0, 2.0, 2.0**16))
    policy.update_made()
    assert skips_until(RETEST, (2.0**power for power in range(16, 0, -1)), policy) == 10


def test_run_that_never_updates_is_a_finding():
    assert skips_until(REPORT, [None] * 50, can_retest=False) == 40


@pytest.mark.parametrize(
    ("fails", "is_reduced", "action"),
    [(True, False, REPORT), (False, False, HOLD), (None, False, REPORT), (False, True, REPORT)],
)
def test_retest_at_the_lowest_scale(fails, is_reduced, action):
    policy, seen = HarmPolicy(), OVERFLOW._replace(loss_scale=1.0, is_reduced=is_reduced)
    assert policy.after_backward(seen).action is RETEST
    assert policy.after_retest(seen, fails).action is action
