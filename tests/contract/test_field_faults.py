"""Faults that every adapter once misjudged. Each script takes its fault from FAULT."""

import sys
from pathlib import Path

import pytest
from harness import Job, environment_python

from contract.test_adapters import ADAPTERS

SCRIPTS = Path(__file__).with_name("scripts")
NAMES = [name for name in ADAPTERS if name != "torch1"]


@pytest.fixture(params=[pytest.param(name, marks=[] if ADAPTERS[name][2] else pytest.mark.old) for name in NAMES])
def job(request, tmp_path, warm_python):
    framework, environment, modules = ADAPTERS[request.param]
    python = environment_python(environment) if environment else sys.executable
    job = Job(tmp_path, lambda: warm_python(python, modules) if modules and warm_python else [python])
    job.write(SCRIPTS / "field_task.py", "field_task.py")
    return job.write(SCRIPTS / f"field_{framework}.py")


def test_a_bad_value_that_an_op_makes_finite_is_still_data(job):
    ran = job.watched(environment={"FAULT": "swallowed"})
    found = ran.finding
    assert (found["rule"], found["phase"], found["samples"]) == ("data.bad-batch", "input", [3]), ran.stderr
    assert (found["confidence"], ran.outcomes["filled_inputs"]) == ("proven", "finite")


def test_a_masked_label_is_not_blamed_for_a_fault_in_its_sample(job):
    ran = job.watched(environment={"FAULT": "masked"})
    assert (ran.finding["cause"], ran.finding["step"]) == ("math", 2), ran.stderr


def test_a_rate_that_blows_up_at_the_first_update_is_divergence(job):
    ran = job.watched(environment={"FAULT": "rate"})
    assert (ran.finding["cause"], ran.finding["step"]) == ("divergence", 1), ran.stderr
    assert ran.outcomes["lower_rate"] == "finite" and any("learning rate" in fix for fix in ran.working_fixes)


def test_a_broken_average_that_is_saved_is_a_finding_and_stops_nothing(job):
    ran = job.by_default(environment={"FAULT": "average"})
    assert (ran.status, ran.finding["rule"], ran.report["stopped"]) == (0, "state.saved-copy", False), ran.stderr
    assert ran.stdout.count("saved") == 3


def test_a_sound_average_and_masked_labels_are_healthy(job):
    ran = job.by_default(environment={"FAULT": ""})
    assert (ran.status, ran.report["status"]) == (0, "healthy"), ran.stderr
