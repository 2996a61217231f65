import pytest

from whynan.probe.core.base.stop_policy import AT_FINDING, NEVER, WHEN_DEAD, LogStopPolicy, StopPolicy, exit_status


def dead_for(updates, seconds, policy=None, key="model"):
    policy = policy or StopPolicy(WHEN_DEAD)
    policy.updated(key, False, 0)
    for _ in range(updates):
        policy.updated(key, False, seconds)
    return policy.why_stop(seconds)


@pytest.mark.parametrize(("updates", "seconds", "stops"), [(100, 120, True), (99, 9999, False), (9999, 119, False)])
def test_dead_run_gets_both_100_updates_and_two_minutes(updates, seconds, stops):
    assert bool(dead_for(updates, seconds)) == stops


def test_no_stop_never_stops():
    policy = StopPolicy(NEVER)
    assert dead_for(1000, 1000, policy) is None
    assert policy.why_not_save(path_exists=True) is None


def test_sweep_is_left_to_move_on():
    policy = StopPolicy(WHEN_DEAD)
    policy.updated("first trial", True, 0)
    policy.checkpointed()
    assert dead_for(1000, 1000, policy, "second trial") is None
    assert policy.why_not_save(path_exists=False) is None
    policy.updated("third trial", True, 1000)
    assert policy.weights_finite and not policy.is_dead


def test_two_models_that_take_turns_are_no_sweep():
    policy = StopPolicy(WHEN_DEAD)
    for step in range(101):
        policy.updated("critic", False, 2 * step)
        policy.updated("generator", True, 2 * step)
    assert policy.why_stop(200) and not policy.weights_finite


def test_reloading_a_checkpoint_starts_the_count_afresh():
    policy = StopPolicy(WHEN_DEAD)
    dead_for(99, 500, policy)
    policy.measured("model", True, 500)
    assert not policy.is_dead
    policy.updated("model", False, 501)
    assert policy.why_stop(1000) is None


def test_run_is_dead_after_100_skipped_updates():
    policy = StopPolicy(WHEN_DEAD)
    for _ in range(99):
        policy.skipped("model", 0)
    assert not policy.is_dead
    for _ in range(101):
        policy.skipped("model", 1)
    assert policy.is_dead and policy.weights_finite
    assert policy.why_stop(121) == "its last 200 updates were all skipped"


def test_save_is_stopped_only_if_a_checkpoint_can_be_lost():
    policy = StopPolicy(WHEN_DEAD)
    policy.updated("model", True, 0)
    assert policy.why_not_save(path_exists=False) is None
    assert policy.why_not_save(path_exists=True)
    policy.checkpointed()
    assert policy.why_not_save(path_exists=False)


def test_log_is_stopped_only_while_it_goes_on_printing_nan():
    old_tail, live = LogStopPolicy(WHEN_DEAD), LogStopPolicy(WHEN_DEAD)
    assert not any(old_tail.is_due(8, seconds) for seconds in range(1000))
    assert [live.is_due(5 + seconds, seconds) for seconds in (0, 119, 120)] == [False, False, True]


def test_fail_fast_waits_for_a_python_that_may_yet_be_watched():
    binary, python = LogStopPolicy(AT_FINDING), LogStopPolicy(AT_FINDING)
    assert [binary.is_due(5 + seconds, seconds) for seconds in (0, 2)] == [False, True]
    assert not any(python.is_due(5 + seconds, seconds, may_yet_be_watched=True) for seconds in range(100))


@pytest.mark.parametrize(
    ("mode", "has_finding", "was_stopped", "ended_dead", "status"),
    [
        (WHEN_DEAD, True, False, False, 3),
        (WHEN_DEAD, True, True, False, 86),
        (WHEN_DEAD, True, False, True, 86),
        (AT_FINDING, True, False, False, 86),
        (NEVER, True, False, False, 86),
        (NEVER, False, False, False, 3),
    ],
)
def test_exit_status(mode, has_finding, was_stopped, ended_dead, status):
    assert exit_status(mode, 3, has_finding, was_stopped, ended_dead) == status
