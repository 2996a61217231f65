"""What every adapter must do. Each script trains the same task, and FAULT says what goes wrong at step 5."""

import stat
import sys
from pathlib import Path

import pytest
from harness import Job, assert_blames, environment_python

SCRIPTS = Path(__file__).with_name("scripts")
# By name: the script's framework, its environment, and what a warm Python imports.
ADAPTERS = {
    "torch": ("torch", None, ("torch._dynamo",)),
    "tensorflow": ("tensorflow", "tf", ("tensorflow", "keras")),
    "jax": ("jax", "jax", ("jax",)),
    "torch1": ("torch", "torch1.9", None),
    "megengine": ("megengine", "mge", None),
}


@pytest.fixture(params=[pytest.param(name, marks=[] if ADAPTERS[name][2] else pytest.mark.old) for name in ADAPTERS])
def job(request, tmp_path, warm_python):
    framework, environment, modules = ADAPTERS[request.param]
    python = environment_python(environment) if environment else sys.executable
    job = Job(tmp_path, lambda: warm_python(python, modules) if modules and warm_python else [python])
    job.can_heal = request.param != "torch1"
    return job.write(SCRIPTS / f"with_{framework}.py")


def test_a_healthy_run_is_watched_and_unchanged(job):
    ran = job.by_default(environment={"FAULT": ""})
    assert (ran.status, ran.report["status"], ran.report["steps_watched"]) == (0, "healthy", 12), ran.stderr
    assert ran.stdout == job.unwatched(environment={"FAULT": ""}).stdout
    printed = [float(line) for line in ran.stdout.split() if line != "saved"]
    assert ran.report["history"]["loss"] == pytest.approx(printed, rel=1e-5)


def test_a_bad_sample_is_data_and_the_dead_run_keeps_its_checkpoint(job):
    ran = job.by_default(environment={"FAULT": "sample"})
    found = ran.finding
    assert (ran.status, found["cause"], found["step"], found["rule"]) == (86, "data", 5, "data.bad-batch"), ran.stderr
    assert found["fixes"] and all(fix["patch"] or fix["remedy"] for fix in found["fixes"] if fix["verified"])
    assert (ran.report["stopped"], ran.stdout.count("saved"), ran.report["rescue"]["updates"]) == (True, 1, 5)
    assert stat.S_IMODE((job.folder / "whynan-out" / ran.report["rescue"]["path"]).stat().st_mode) == 0o600


def test_a_singular_derivative_is_math_on_its_forward_line(job):
    assert_blames(job.watched(environment={"FAULT": "singularity"}), "math", phase="backward", step=5, fix=job.can_heal)


def test_healing_brings_a_run_with_a_bad_sample_to_its_end(job):
    if not job.can_heal:
        pytest.skip("this adapter does not heal")
    ran = job.by_default("--heal", environment={"FAULT": "sample"})
    assert (ran.status, ran.report["status"], ran.stdout.count("saved")) == (0, "healed", 3), ran.stderr
    assert "nan" not in ran.stdout and (ran.report["heal"]["steps_redone"], ran.report["heal"]["steps_skipped"]) == (
        1,
        0,
    )
