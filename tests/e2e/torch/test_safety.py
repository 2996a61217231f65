"""What must hold for whynan to be left on: it survives its own faults, and costs little on any device."""

import json
import sys
from pathlib import Path

import fuzz
import pytest
from faults import broken
from harness import SUPPORT, assert_blames, machine

SCRIPTS = Path(__file__).with_name("scripts")

FAULTY = """
    model = mlp()
    def loss_of(step, x, y):
        return (model(x) * (step != 3)).square().sum().sqrt()  # guilty
    train(model, loss_of)
"""
HEALTHY = FAULTY.replace("step != 3", "1")
FULL_DISK = """
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
"""


@pytest.mark.parametrize(
    "victim",
    [
        "torch.record.tape Tape _close",
        "torch.monitor.backward Watch before_backward",
        "torch.base.measure read",
        "core.record.history History add",
        "torch.monitor.updates UpdateWatch after_update",
        "torch.record.tape ModuleState",
        "core.base.evidence write_json",
    ],
)
def test_training_survives_a_fault_in_the_watch(job, victim):
    ran = job.run(broken(victim) + HEALTHY)
    assert (ran.status, ran.report["status"], ran.stderr.count("injected")) == (0, "unwatched", 1)
    assert ran.stdout == job.write(HEALTHY).unwatched().stdout


LOADED = """
    batches = iter(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 16))
    model = nn.ModuleList([mlp(), mlp()])
    train(model, lambda *_: F.cross_entropy(model[0](next(batches)[0] * 2), Y[:16]))
"""


@pytest.mark.parametrize(
    "victim",
    [
        "torch.base.global_state generators_near",
        "torch.record.dataloader Fetch",
        "torch.record.tape Tape record_source",
        "torch.record.partial_updates Touched norms_of",
    ],
)
def test_training_survives_a_fault_in_a_shortcut(job, victim):
    ran = job.run(broken(victim) + LOADED)
    assert (ran.status, ran.report["status"], ran.stderr.count("injected")) == (0, "unwatched", 1)
    assert ran.stdout == job.write(LOADED).unwatched().stdout


def test_the_verdict_survives_a_fault_in_fetching_a_batch_again(job):
    start = broken("torch.replay.refetch fetch_again")
    ran = job.run(start + "    X[70] = math.nan" + LOADED)
    assert (ran.status, ran.finding["cause"], ran.finding["samples"]) == (86, "data", [6])


@pytest.mark.parametrize(
    ("victim", "cause"),
    [
        ("torch.diagnose.recorded_step TorchRecordedStep trace", "unknown"),
        ("core.diagnose.runner explain", "unknown"),
        ("torch.diagnose.recorded_step TorchRecordedStep batch", "math"),
        ("torch.diagnose.recorded_step TorchRecordedStep save_capsule", "math"),
        ("core.diagnose.fixes ladders", "math"),
    ],
)
def test_the_verdict_so_far_survives_a_fault_in_the_diagnosis(job, victim, cause):
    ran = job.run(broken(victim) + FAULTY)
    assert (ran.status, ran.report["finding"]["step"], ran.report["finding"]["cause"]) == (86, 3, cause)
    assert ran.stderr.count("injected") == 1 and "Traceback" not in ran.stderr


def test_an_experiment_that_runs_out_of_memory_is_not_run(job):
    source = """
    class Hungry(nn.Linear):
        def forward(self, x):
            out = super().forward(x)
            torch.empty(1 << 58 if out.element_size() == 8 else 1)
            return out
    """
    ran = job.run(source + FAULTY.replace("mlp()", "Hungry(8, 3)"))
    assert (ran.finding["cause"], ran.finding["confidence"], ran.outcomes["float64"]) == ("math", "possible", "not_run")
    assert "out of memory" in ran.stderr


LARGE = """
    model = nn.Sequential(nn.Linear(8, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 3))
"""


def test_a_large_weights_gradient_is_judged_before_it_is_dropped(job):
    source = """
    model[2].weight.data[7, 7] = 0
    def loss_of(step, x, y):
        return F.cross_entropy(model(x), y) + model[2].weight.square().sqrt().sum()  # guilty
    train(model, loss_of)
    """
    ran = job.run(LARGE + source)
    assert_blames(ran, "math", "sqrt")
    assert [each["detail"] for each in ran.finding["experiments"][:2]] == ["1 of 6 gradients not finite"] * 2


@pytest.mark.slow
def test_a_large_model_is_widened_without_a_copy_of_its_weights(job):
    source = SCRIPTS / "large_model_widened_without_copy.py"
    ran = job.run(source, "--no-stop")
    assert ran.outcomes["float64"] == "finite", ran.stderr
    before, after = (int(line) << 10 for line in ran.stdout.splitlines() if line.isdigit())
    wide_copy, rescue_copy = 12 * 2000 * 2000 * 8, 6 * 2000 * 2000 * 4
    assert after - before < wide_copy + rescue_copy


def test_a_bad_loss_that_holds_a_derivative_is_still_widened(job):
    source = """
    def loss_of(step, x, y):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.log().mean()  # guilty
    train(model, loss_of)
    """
    ran = job.run(LARGE + source)
    assert (ran.finding["cause"], ran.outcomes["float64"]) == ("math", "nonfinite")


def test_a_full_disk_costs_neither_the_training_nor_the_verdict(job):
    ran = job.run(FULL_DISK + HEALTHY)
    assert (ran.status, ran.stdout.count("step"), ran.stderr.count("cannot write")) == (0, 12, 1)
    assert "could not write" in ran.report["unwatched_because"]
    ran = job.run(FULL_DISK + FAULTY)
    assert (ran.status, ran.stdout.count("step"), ran.stderr.count("cannot write")) == (86, 3, 1)
    assert "cause: math (proven), step 3" in ran.stderr and "clamp(min=1e-8)" in ran.stderr
    assert ran.report["status"] == "unwatched"


def test_an_output_folder_that_stops_taking_writes(job):
    # Permissions do not bind root, so the folder gives way to a file.
    source = "    import os, shutil; shutil.rmtree('whynan-out'); open('whynan-out', 'w').close()" + FAULTY
    ran = job.write(source).execute(sys.executable, "-m", "whynan", "run", "--fail-fast", "--", *job.python, "train.py")
    assert ran.status == 86 and "cause: math" in ran.stderr and "Traceback" not in ran.stderr


@pytest.mark.slow
def test_a_slow_disk_is_written_to_less_often(job):
    source = SCRIPTS / "slow_disk_written_to_less.py"
    ran = job.run(source)
    # At the first step, at the end, and perhaps where the clock came round between them.
    assert 2 <= ran.stdout.count("written") <= 3
    assert (ran.report["steps_watched"], ran.report["complete"]) == (12, True)


def test_sigkill_in_mid_diagnosis_leaves_a_report(cold_job):
    cold_job.write(
        broken("torch.diagnose.recorded_step TorchRecordedStep batch", "__import__('os').killpg(0, 9)") + FAULTY
    )
    assert cold_job.start("run", "train.py", start_new_session=True).wait(200) == -9
    shown = cold_job.whynan("report", "whynan-out")
    assert shown.status == 86 and "cause: math" in shown.stdout and "this report is partial" in shown.stdout


def test_a_file_that_is_not_ours_is_not_replaced(cold_job):
    (cold_job.folder / "report.json").write_text('{"accuracy": 0.9}')
    ran = cold_job.write("print('ran')", prelude="").whynan("run", "--out", ".", "train.py")
    assert (ran.status, ran.stdout, (cold_job.folder / "report.json").read_text()) == (2, "", '{"accuracy": 0.9}')


COUNTED = """
    from machine import counts, device
    def work_in_a_step(layers):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(layers))).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(6):
            counts.clear()
            model(batch(step)[0].to(device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return dict(counts)
    print(__import__("json").dumps([work_in_a_step(2), work_in_a_step(20)]))
"""


def test_work_on_the_device_does_not_grow_with_the_model(job):
    job.write(machine(), "machine.py", prelude="").write(COUNTED)
    plain, watched = (json.loads(ran.stdout) for ran in (job.unwatched(), job.watched()))
    small, large = (
        {op: n - ours.get(op, 0) for op, n in its.items() if n != ours.get(op, 0)}
        for ours, its in zip(plain, watched, strict=True)
    )
    assert small == large and sum(small.values()) <= 12
    assert small["download"] + small.get("_local_scalar_dense", 0) <= 1


@pytest.mark.slow
def test_planted_faults_are_named(job):
    ran = job.execute(sys.executable, SUPPORT / "planted.py", 24)
    assert len(ran.stdout.splitlines()) == 1, ran.stdout + ran.stderr
    assert list(json.loads(ran.stdout).values()) == [[3, 3]] * 8


@pytest.mark.parametrize("reader", fuzz.READERS)
def test_readers_survive_mutated_input(reader):
    assert [(seed, trouble) for seed in range(150) if (trouble := fuzz.trouble_with(reader, seed))] == []


@pytest.mark.parametrize("style", ["terminal", "html", "markdown", "json"])
@pytest.mark.parametrize("stored", ["report.json", "run"])
def test_format_1_still_opens(job, stored, style):
    ran = job.whynan("report", fuzz.STORED / stored, "--format", style)
    assert ran.status == 86 and "sqrt has no finite derivative" in ran.stdout, ran.stderr


def test_a_capsule_and_remedies_of_format_1_still_work(job):
    ran = job.whynan("replay", fuzz.STORED / "capsule.zip", "--json", "--python", sys.executable)
    here = json.loads(ran.stdout)["here"]
    assert (ran.status, here["op"]["cpu_sound"], here["step"]["device"]["sound"]) == (86, False, False)
    ran = job.run("    train(m := mlp(), lambda s, x, y: m(x).sum())", "--remedies", fuzz.STORED / "remedies.json")
    assert ran.report["status"] == "healthy" and "Remedies applied" in ran.stderr


def test_the_stopped_process_itself_exits_with_the_status(job):
    ran = job.write(FAULTY).whynan("run", "--fail-fast", "--", "sh", "-c", f"{sys.executable} train.py; echo status $?")
    assert ran.stdout.splitlines()[-1] == "status 86"
