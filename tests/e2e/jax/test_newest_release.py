"""What JAX's private API has changed since the release that the other tests use."""

from pathlib import Path

import numpy as np
import pytest
from harness import Job, assert_blames, environment_python

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path, lambda: [environment_python("jax-newest")], "")


def test_scans_are_followed_and_the_good_weights_put_back(job):
    ran = job.write(SCRIPTS / "scans_inside_and_around.py").by_default()
    assert_blames(ran, "math", "sqrt", phase="backward", step=1)
    assert np.isfinite(np.load(job.folder / "final.npy")).all()
