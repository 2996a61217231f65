"""The probe keeps little alive, and what it lets go of costs no verdict."""

from pathlib import Path

import pytest
from harness import assert_blames, assert_untouched

SCRIPTS = Path(__file__).with_name("scripts")

# So that glibc gives freed tensors back.
RETURNING = {"MALLOC_MMAP_THRESHOLD_": "65536"}
PEAK = """
    import resource
    def peak_mb():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
"""
EVALUATION = """
    import numpy
    class Wide(nn.Linear):
        def forward(self, x, *others):
            return super().forward(x).sum() + torch.ones(10_000_000)
    class FirstToken(Wide):
        def forward(self, x):
            return super().forward(x)[:3]
    class Attentive(Wide):
        def forward(self, x):
            self.attention = super().forward(x)
            return self.attention[:3].clone()
    class Detector(nn.Linear):
        def forward(self, frame):
            return super().forward(X)
    wide, first_token, attentive, detector = Wide(8, 3), FirstToken(8, 3), Attentive(8, 3), Detector(8, 3)
    deep = nn.Sequential(*[nn.Identity() for _ in range(20_000 * {is_deep})], nn.Linear(8, 3))
    train(model := mlp(), lambda step, x, y: model(x).mean(), 2)
    with torch.{mode}():
        for turn in range(40):
            {work}
            if turn == 2:
                before = peak_mb()
    print(peak_mb() - before)
"""
TEACHER = """
    class Teacher(nn.Linear):
        def forward(self, x):
            sizes = super().forward(x[:, :8]).abs()[:, :1] + self.shift
            return sizes.log() * torch.ones({width})  # guilty
    class FirstToken(Teacher):
        def forward(self, x):
            return super().forward(x)[:, :3]
    teacher, model = {kind}(8, 3), mlp()
    def loss_of(step, x, y):
        teacher.shift = 1.0 if step != 3 else -99.0
        with torch.no_grad():
            target = ((teacher({given}) / 2 + 1) * 3).softmax(1)[:, :3].clone()
        return (model(x) - target).square().mean()
    train(model, loss_of, 5)
"""


@pytest.mark.parametrize(
    ("mode", "work"),
    [
        ("no_grad", "wide(X)[0].item()"),
        ("no_grad", "wide(X)[:20_000].mean()"),
        ("inference_mode", "wide(X)[:9][:3].mean()"),
        ("no_grad", "first_token(X)"),
        ("no_grad", "attentive(X)"),
        ("no_grad", "torch.tensor(numpy.ones(5_000_000)[:4])"),
        ("no_grad", "detector(numpy.ones(2_000_000))"),
        ("no_grad", "detector([bytes([turn]) * 16_000_000])"),
        ("no_grad", "deep(X)"),
    ],
)
@pytest.mark.slow
def test_an_evaluation_loop_does_not_pile_up_memory(cold_job, work, mode):
    source = PEAK + EVALUATION.format(work=work, mode=mode, is_deep="deep" in work)
    ran = cold_job.run(source, environment=RETURNING)
    assert ran.report["status"] == "healthy" and ran.report["probe_failure"] is None
    assert int(ran.stdout.split()[-1]) < 48


@pytest.mark.parametrize(
    "work", ["cell(state, context)", "state + (state.sum() * context[:250_000])[0]", "masked(state)"]
)
@pytest.mark.slow
def test_a_loop_that_reads_the_same_tensor_does_not_pile_up_copies(cold_job, work):
    source = f"""
    class Cell(nn.Linear):
        def forward(self, state, context=(0,)):
            return super().forward(state).tanh() + context[0]
    cell, masked, context = Cell(8, 8), Cell(8, 8), torch.ones(1_000_000)
    masked.register_buffer("mask", torch.ones(500, 500))
    def loss_of(step, x, y):
        state = cell(x)
        for _ in range(200):
            state = ({work}).tanh()
        return (state * (step != 2)).square().sum().sqrt()  # guilty
    optimizer = torch.optim.SGD([*cell.parameters(), *masked.parameters()], 0.1)
    before = peak_mb()
    train(cell, lambda *given: (loss_of(*given), print("grew", peak_mb() - before))[0], 3, optimizer)
    """
    ran = cold_job.run(PEAK + source, environment=RETURNING)
    assert_blames(ran, "math", "sqrt", fix=False, step=2)
    assert int(ran.stdout.split()[-1]) < 100


def test_the_room_for_copies_is_given_back_after_each_step(job):
    source = SCRIPTS / "room_for_copies_given_back.py"
    assert_blames(job.run(source), "math", "sqrt", step=9)


@pytest.mark.parametrize(("kind", "width"), [("Teacher", 400_000), ("Teacher", 1_100_000), ("FirstToken", 1_100_000)])
def test_a_large_output_of_a_frozen_model_is_not_taken_for_data(job, kind, width):
    assert_blames(job.run(TEACHER.format(kind=kind, width=width, given="x")), "math", "log", step=3)


def test_a_frozen_model_that_cannot_be_run_again_is_not_taken_for_data_either(job):
    given = "torch.from_numpy(x.numpy().repeat(140_000, 1))"
    finding = job.run(TEACHER.format(kind="Teacher", width=1_100_000, given=given)).finding
    assert (finding["cause"], finding["step"]) == ("unknown", 3)


def test_a_slice_of_a_large_data_set_is_traced(job):
    source = SCRIPTS / "slice_large_data_set_traced.py"
    assert_blames(job.run(source), "data", "log", step=3, samples=[2])


def test_a_new_batch_is_not_taken_for_an_old_result_whose_id_it_got(job):
    source = SCRIPTS / "new_batch_not_taken.py"
    assert_blames(job.run(source), "data", step=3, samples=[5])


@pytest.mark.parametrize(("spoils_data", "op", "most_tensors"), [(False, "sqrt", 1), (True, "log", 16)])
@pytest.mark.slow
def test_large_data_code_is_replayed_only_for_a_bad_value_and_not_held_at_once(cold_job, spoils_data, op, most_tensors):
    source = f"""
    model = mlp()
    def loss_of(step, x, y):
        wide = (x.abs() - 99 * (step == 3 and {spoils_data})).log().repeat(1, 140_000)
        for _ in range(32):
            wide = wide * 1.01
        print(peak_mb(), flush=True)
        return (model(wide[:, :8].clone()) * (step != 3)).square().sum().sqrt()
    train(model, loss_of, 5)
    """
    ran = cold_job.run(PEAK + source, "--no-stop", environment=RETURNING)
    assert (ran.finding["op"], ran.finding["step"]) == (op, 3)
    peaks = [int(line) for line in ran.stdout.splitlines() if line.isdigit()]
    assert peaks[4] - peaks[3] < most_tensors * 36


def test_small_calls_do_not_set_off_the_garbage_collector(job):
    source = SCRIPTS / "small_calls_do_not_set.py"
    assert int(job.run(source).stdout.split()[-1]) < 16


def test_large_weights_can_still_be_swapped(job):
    """That fails for a tensor to which anything refers weakly."""
    source = SCRIPTS / "large_weights_can_still_be.py"
    assert_untouched(job, source, steps=2)


def test_the_models_of_earlier_folds_are_freed_though_they_keep_their_output(job):
    source = SCRIPTS / "models_earlier_folds_are_freed.py"
    assert assert_untouched(job, source, steps=8).stdout.endswith("[False, False, False, True]\n")


@pytest.mark.parametrize(("called", "cause"), [("model", "math"), ("model[:]", "unknown")])
def test_optimizers_made_between_the_two_passes_hide_no_fault(job, called, cause):
    source = f"""
        model = mlp()
        for step in range(5):
            loss = ({called}(X) * (step != 3)).square().sum().sqrt()
            optimizers = [torch.optim.SGD(model[at].parameters(), 0.1) for at in (0, 2)]
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
    """
    finding = job.run(source).finding
    assert (finding["cause"], finding["step"], finding["weights_hit"]) == (cause, 3, False)


def test_memory_stays_flat_and_deleted_models_are_freed(cold_job):
    ran = cold_job.run(
        SCRIPTS / "memory_stays_flat_and_deleted.py",
        environment=RETURNING,
    )
    growth, deleted = ran.stdout.split()
    assert ran.report["steps_watched"] == 500
    assert float(growth) < 1.1
    assert deleted == "None"
