"""PyTorch 1.9, in an environment with no whynan in it."""

from pathlib import Path

import pytest
from harness import Job, assert_blames, environment_python

from e2e.torch.replay import test_leftovers

SCRIPTS = Path(__file__).with_name("scripts")

pytestmark = pytest.mark.old


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path, lambda: [environment_python("torch1.9")])


def test_awkward_healthy_script_is_untouched(job):
    source = SCRIPTS / "awkward_healthy_script_untouched.py"
    ran = job.run(source)
    assert (ran.status, ran.report["status"], ran.report["steps_watched"]) == (0, "healthy", 30), (
        ran.stderr,
        ran.report["probe_failure"],
    )
    assert ran.stdout == job.unwatched().stdout
    assert "skipped or replaced" in ran.stderr


SINGULAR = """
    class Distance(nn.Module):
        def forward(self, h):
            return (h - h[:1]).pow(2).sum(1).sqrt()  # guilty
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.distance = nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.Dropout(0.1)), Distance()
        def forward(self, x, far):
            h = self.body(x)
            return h + self.distance(h)[:, None] if far else h
    model = Net()
"""


def test_backward_singularity_is_math_and_heal_only_stops(job):
    ran = job.run(SINGULAR + "    train(model, lambda step, x, y: F.cross_entropy(model(x, step == 5), y))", "--heal")
    assert_blames(ran, "math", "sqrt", fix=False, step=5, phase="backward", module="distance", weights_hit=False)
    assert (ran.outcomes["replay"], ran.outcomes["float64"]) == ("nonfinite", "nonfinite")
    assert "Upgrade to PyTorch 2.0" in ran.stderr


def test_update_by_hand_is_replayed_from_the_earlier_weights(job):
    ran = job.run(SCRIPTS / "update_by_hand_replayed_from.py")
    assert_blames(ran, "math", "pow", fix=False, step=3, weights_hit=True)


def test_bad_sample_is_data_and_replays_leave_the_run_as_it_was(job):
    ran = job.run(
        SCRIPTS / "bad_sample_data_and_replays.py",
        "--no-stop",
    )
    assert_blames(ran, "data", step=3, samples=[2], phase="input", confidence="proven")
    assert ran.stdout == job.unwatched().stdout


def test_overflow_behind_a_random_draw_is_precision(job):
    ran = job.run(SCRIPTS / "overflow_behind_random_draw_precision.py")
    assert_blames(ran, "precision", "exp", step=4, phase="forward")


def test_loss_that_ends_the_script_before_backward_is_explained(job):
    ran = job.run(SCRIPTS / "loss_ends_script_before_backward.py")
    assert_blames(ran, "math", "log", fix=False, step=2)


@pytest.mark.parametrize("work", ["cell(state, context)", "masked(state)"])
@pytest.mark.slow
def test_a_loop_that_reads_the_same_tensor_does_not_pile_up_copies(job, work):
    source = f"""
        import resource
        class Cell(nn.Linear):
            def forward(self, state, context=(0,)):
                return super().forward(state).tanh() + context[0]
        cell, masked, context = Cell(8, 8), Cell(8, 8), torch.ones(1_000_000)
        masked.register_buffer("mask", torch.ones(1000, 1000))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for step in range(3):
            state = cell(X)
            for _ in range(100):
                state = {work}
            print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
            (state * (step != 2)).square().sum().sqrt().backward()  # guilty
            cell.weight.data -= 1e-4 * cell.weight.grad
    """
    ran = job.run(source, environment={"MALLOC_MMAP_THRESHOLD_": "65536"})
    assert_blames(ran, "math", "sqrt", fix=False, step=2)
    assert int(ran.stdout.split()[-1]) < 100


def test_bad_gradients_at_the_end_of_a_run_are_mentioned(job):
    source = SCRIPTS / "bad_gradients_at_end_run.py"
    ran = job.run(source)
    assert (ran.status, ran.report["status"]) == (0, "healthy")
    assert "Gradients were not finite from step 2 on, and no update used them." in " ".join(ran.stderr.split())


def test_high_rate_is_divergence(job):
    ran = job.run(SCRIPTS / "high_rate_divergence.py")
    assert (ran.finding["cause"], ran.finding["source"]) == ("divergence", "optimizer.step()")


def test_bad_initial_weight_is_state(job):
    ran = job.run(SCRIPTS / "bad_initial_weight_state.py")
    found = ran.finding
    assert (found["cause"], found["tensor"], found["phase"], ran.outcomes["reset_state"]) == (
        "state",
        "2.bias",
        "init",
        "finite",
    )


@pytest.mark.parametrize(
    ("fault", "outcomes"),
    [
        ("model(x) / next(divisors)", {"replay": "finite", "repeat": "finite"}),
        ("model(x) + (model(x).detach() * 0 / (step != 3))", {"replay": "nonfinite"}),
    ],
    ids=["hidden state", "computed outside the graph"],
)
def test_what_a_replay_cannot_decide_is_unknown(job, fault, outcomes):
    ran = job.run(
        f"""
        model, divisors = mlp(), iter([1, 1, 1, 0] + [1] * 99)
        class Scores(nn.Module):
            def forward(self, x, step):
                return {fault}
        scores = Scores() if "divisors" in {fault!r} else Scores().forward
        train(model, lambda step, x, y: F.cross_entropy(scores(x, step), y))
        """
    )
    assert (ran.finding["cause"], ran.finding["step"]) == ("unknown", 3)
    assert outcomes.items() <= ran.outcomes.items()


def test_loss_scaler_may_skip_overflows_but_not_a_singularity(job):
    ran = job.run(
        SINGULAR
        + """
    # GradScaler has kernels for CUDA alone.
    scaler = torch.cuda.amp.GradScaler(enabled=False)
    scaler._enabled, scaler._scale, scaler._growth_tracker = True, torch.tensor(3e38), torch.tensor(0)
    torch.Tensor.is_cuda = True
    for step in range(12):
        x, y = batch(step)
        model.zero_grad()
        scaler.scale(1e3 * F.cross_entropy(model(x, step >= 8), y)).backward()
        if not all(weight.grad.isfinite().all() for weight in model.parameters()):
            scaler._scale /= 1e20
            print("skipped", step)
    """
    )
    assert_blames(ran, "math", "sqrt", fix=False, step=8)
    assert ran.stdout == "skipped 0\nskipped 8\n"


@pytest.mark.parametrize(("talks", "cause"), [(False, "data"), (True, "unknown")])
@pytest.mark.slow
def test_one_rank_replays_without_a_collective(job, talks, cause):
    ran = job.run(
        f"""
        import os, torch.distributed as dist, torch.multiprocessing as mp
        from torch.distributed import all_reduce
        def work(rank):
            dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store", rank=rank, world_size=2)
            inner = mlp()
            if {talks}:
                inner.register_forward_pre_hook(lambda *_: all_reduce(torch.ones(1)))
            model = nn.parallel.DistributedDataParallel(inner)
            X[26, 0] = math.nan if rank else 0
            train(model, lambda step, x, y: F.cross_entropy(model(x), y))
        mp.start_processes(work, nprocs=2, start_method="fork")
        """
    )
    assert (ran.status, ran.finding["cause"], ran.finding["step"]) == (86, cause, 3), ran.stderr
    assert ran.outcomes["replay"] == ("not_run" if talks else "nonfinite")
    assert talks or (ran.finding["rank"], ran.finding["samples"]) == (1, [2])


def test_failure_of_the_probe_lets_training_go_on(job):
    ran = job.run(SCRIPTS / "failure_probe_lets_training_go.py")
    assert (ran.status, ran.report["status"], len(ran.stdout.splitlines())) == (0, "unwatched", 12)
    assert "TypeError" in ran.report["probe_failure"]["summary"]


def test_older_release_is_unwatched(job):
    (job.folder / "torch.py").write_text('__version__ = "1.8.2"')
    ran = job.write("import torch", prelude="").watched()
    assert (ran.status, ran.report["status"]) == (0, "unwatched")
    assert "needs PyTorch 1.9 or later" in ran.stderr


def test_a_weight_that_the_step_may_have_spoiled_is_not_said_to_have_been_bad_before(job):
    finding = job.run(test_leftovers.centred("a parameter", fault="X[43] = 0")).finding
    assert (finding["cause"], finding["confidence"]) == ("state", "possible")
    assert "fails from finite values too" in finding["summary"]


def test_a_dead_run_keeps_its_checkpoint_and_trains_on_from_the_rescue_file(job):
    source = """
    net, first = nn.Sequential(mlp(), nn.BatchNorm1d(3)), 0
    adam = torch.optim.Adam(net.parameters(), 1e-2)
    # resume
    try:
        for step in range(first, 12):
            x, y = batch(step)
            adam.zero_grad()
            F.cross_entropy(net(x * (math.nan if step == 5 and len(sys.argv) == first + 1 else 1)), y).backward()
            adam.step()
            if step % 4 == 3:
                torch.save(net.state_dict(), f"{step}.pt")
    finally:
        torch.save({"model": net}, "final.pt")
        print(all(each.isfinite().all() for each in net.state_dict().values()), net[1].weight.tolist())
    """
    ran = job.write(source).by_default()
    assert (ran.status, ran.report["stopped"], ran.report["rescue"]["updates"]) == (86, True, 5), ran.stderr
    assert ran.stdout.startswith("True") and [path.name for path in sorted(job.folder.glob("*.pt"))] == [
        "3.pt",
        "final.pt",
    ]
    sound = job.unwatched("sound").stdout
    lines = "\n    ".join([*ran.report["rescue"]["load"], "first = 5"])
    assert job.write(source.replace("# resume", lines)).unwatched().stdout == sound


def test_a_sweep_goes_on_and_replays_leave_no_trace(job):
    source = SCRIPTS / "sweep_goes_on_and_replays.py"
    ran = job.write(source).by_default()
    assert (ran.status, ran.finding["step"], ran.outcomes["replay"]) == (0, 6, "nonfinite"), ran.stderr
    assert ran.stdout == job.unwatched().stdout
