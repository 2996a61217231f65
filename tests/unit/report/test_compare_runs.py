"""A whole run on the accelerator against the CPU, and two saved runs."""

import math
import random

import pytest

from whynan.report.compare_runs import find_parting


def noisy_losses(seed, floor=0.2):
    noise = random.Random(seed)
    return [(floor + 2 * math.exp(-step / 40)) * noise.lognormvariate(0, 0.2) for step in range(300)]


@pytest.mark.parametrize("seed", range(20))
def test_other_random_numbers_are_no_parting_but_a_run_that_stalls_is(seed):
    assert find_parting(noisy_losses(seed), noisy_losses(seed + 100), rounding=None) is None
    assert find_parting(noisy_losses(seed), noisy_losses(seed + 100, floor=2.2), rounding=None) is not None
