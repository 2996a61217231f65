"""A blow-up is traced to its onset, proven from a snapshot, and taken back."""

import subprocess
from pathlib import Path
from statistics import median

import pytest
from harness import assert_healed, on_faulty_device
from ranks_job import LOOPBACK

SCRIPTS = Path(__file__).with_name("scripts")


def run(job, fault, *flags):
    return job.write(SCRIPTS / "regression.py").by_default(*flags, environment={"FAULT": fault})


def has_learned(ran):
    """The model, and its moving average."""
    *losses, of_average = map(float, ran.stdout.split())
    return len(losses) == 260 and median(losses[-40:]) < 0.15 and of_average < 0.2


def test_a_record_that_kicked_the_weights(job):
    ran = run(job, "record")
    found = ran.finding
    assert (found["rule"], found["onset"]["updates"], found["records"][0]["index"]) == ("data.kick", 100, 3207), (
        ran.stderr
    )
    assert found["step"] > 101 and (ran.outcomes["rerun"], ran.outcomes["without_batch"]) == ("nonfinite", "finite")
    assert ran.report["rescue"]["updates"] <= 100
    assert "Gradient norm, by layer" in (job.folder / "whynan-out/report.html").read_text()
    assert has_learned(run(job, "record", "--remedies", "whynan-out/remedies.json"))


def test_batches_too_large_to_keep_are_loaded_again(job):
    found = run(job, "large", "--fail-fast").finding
    assert (found["rule"], found["confidence"], found["records"][0]["index"]) == ("data.kick", "proven", 3207)


def test_a_finite_blow_up_is_unstable_and_changes_nothing(job):
    ran = run(job, "finite")
    assert (ran.status, ran.report["status"], ran.finding["cause"]) == (0, "unstable", "divergence"), ran.stderr
    assert (ran.finding["onset"]["updates"], ran.report["rescue"]["updates"]) == (100, 100)
    assert ran.stdout == job.unwatched(environment={"FAULT": "finite"}).stdout
    subprocess.run(ran.report["apply"].split(), cwd=job.folder, check=True)
    assert median(map(float, job.unwatched(environment={"FAULT": "finite"}).stdout.split()[-40:])) < 0.15


def test_fail_fast_stops_an_unstable_run(job):
    ran = run(job, "finite", "--fail-fast")
    assert (ran.status, ran.report["status"], ran.report["stopped"]) == (86, "unstable", True)


def test_a_negative_rate_is_named(job):
    found = run(job, "negative").finding
    assert (found["cause"], found["onset"]["updates"]) == ("divergence", 101) and "negative" in found["summary"]


def test_a_new_task_is_healthy(job):
    ran = run(job, "new task", "--heal")
    assert (ran.report["status"], ran.report["heal"]["actions"]) == ("healthy", [])
    assert ran.stdout == job.unwatched(environment={"FAULT": "new task"}).stdout


@pytest.mark.parametrize("fault", ["record", "jump"])
def test_a_rollback_gives_the_run_back_with_its_average(job, fault):
    ran = run(job, fault, "--heal")
    heal = assert_healed(ran, "rollback")
    assert has_learned(ran) and heal["rollbacks"] == 1 and heal["updates_lost"] > 0, ran.stderr
    assert run(job, fault, "--remedies", heal["remedies_file"]).report["status"] == "healthy"


@pytest.mark.parametrize("fault", ["nan", "finite"])
def test_ranks_go_back_together(job, fault):
    ran = job.run(SCRIPTS / "two_ranks.py", "--heal", environment={**LOOPBACK, "FAULT": fault, "ENGINE": "ddp"})
    assert_healed(ran, "rollback")
    first, second = ran.stdout.splitlines()
    assert first == second and first.startswith("True")


def test_each_rank_takes_its_own_shard_back(job):
    ran = job.run(SCRIPTS / "two_ranks.py", "--heal", environment={**LOOPBACK, "FAULT": "nan", "ENGINE": "fsdp2"})
    assert_healed(ran, "rollback", "rollback")
    assert [line.split()[0] for line in ran.stdout.splitlines()] == ["True", "True"]


@pytest.mark.parametrize("device", ["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_a_snapshot_that_was_copied_in_the_background_is_whole_when_it_is_put_back(job, device, request):
    if device == "cuda":
        request.getfixturevalue("needs_cuda")
    ran = job.write(SCRIPTS / "large_state.py").whynan("run", "--heal", "--", *job.python, "train.py", device)
    assert_healed(ran, "rollback")
    loss, copies = ran.stdout.split()
    assert float(loss) < 0.1 and copies != "0"


def test_a_job_that_fits_under_a_memory_cap_still_does(cold_job):
    source = """
        import resource
        model = nn.Sequential(nn.Linear(8, 3000), nn.Linear(3000, 3000), nn.Linear(3000, 3))
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
        used = int(open("/proc/self/statm").read().split()[0]) * 4096
        resource.setrlimit(resource.RLIMIT_AS, (used + (150 << 20),) * 2)
        train(model, lambda step, x, y: F.cross_entropy(model(x), y), 40, optimizer)
    """
    ran = cold_job.write(source).by_default()
    assert (ran.status, ran.report["status"]) == (0, "healthy") and "too short for a snapshot" in ran.stderr


FINITE_FLIP = """
if name == "gelu" and calls == {}:
    outputs[0].view(-1)[0] = 1e3
"""


def test_a_finite_fault_of_the_device_is_caught_by_computing_steps_again(job):
    """Each step before it has run twice, so the 21st call is that of step 10."""
    ran = on_faulty_device(job, FINITE_FLIP.format(21)).watched("--recheck", "1", "--heal")
    assert (ran.finding["rule"], ran.finding["step"]) == ("hardware.silent-fault", 10), ran.stderr
    assert assert_healed(ran, "retry")["steps_redone"] == 1
