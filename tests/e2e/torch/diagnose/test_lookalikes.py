"""Faults that a careless experiment would lay on another cause."""

from pathlib import Path

import pytest
from harness import assert_blames

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.mark.parametrize(
    ("logits", "loss"), [("model(x)", "made"), ("None", "model(x)")], ids=["after the model", "on its line"]
)
def test_a_loss_that_fails_on_every_ordinary_label_is_math(job, logits, loss):
    ran = job.run(f"""
        model = mlp()
        def loss_of(step, x, y):
            made, wanted = {logits}, F.one_hot(y, 3).float()
            return (wanted * (wanted.log() - {loss}.log_softmax(1))).sum(1).mean()  # guilty
        train(model, loss_of)
    """)
    assert_blames(ran, "math", "log", step=0)


def test_a_constant_feature_is_data_even_on_the_models_line(job):
    ran = job.run(SCRIPTS / "constant_feature_data_even.py")
    assert_blames(ran, "data", "div", step=3)


@pytest.mark.parametrize("width", [16, 1024])
def test_a_weights_hook_runs_in_the_wider_replay_too(job, width):
    ran = job.run(f"""
        model = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, {width}), nn.Linear({width}, 3))
        model[1].weight.register_hook(lambda gradient: gradient / gradient.abs().max())  # guilty
        train(model, lambda step, x, y: F.cross_entropy(model(x), y) * (step != 4), 5)
    """)
    assert_blames(ran, "math", "div", step=4)
    assert ran.outcomes["float64"] == "nonfinite"


@pytest.mark.parametrize("kind", ["torch.HalfTensor", "'torch.HalfTensor'"])
def test_a_cast_to_a_legacy_type_is_widened(job, kind):
    ran = job.run(f"""
        model = mlp()
        def loss_of(step, x, y):
            return (model(x) * (1e6 if step == 4 else 1)).type({kind}).float().abs().mean()  # guilty
        train(model, loss_of)
    """)
    assert_blames(ran, "precision", fix=False, step=4, confidence="proven")


def test_a_tensor_that_stays_narrow_does_not_show_that_float64_fails(job):
    ran = job.run(SCRIPTS / "tensor_stays_narrow_does.py")
    assert_blames(ran, "unknown", "exp", fix=False)
    assert ran.outcomes["float64"] == "not_run"


@pytest.mark.parametrize("due", [4, 99])
def test_gradients_from_torch_func_are_caught_at_the_update_and_not_called_state(job, due):
    ran = job.run(f"""
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def loss_of(weights, x, gate):
            return (torch.func.functional_call(model, weights, x) * gate).square().sum().sqrt()
        for step in range(8):
            weights = {{name: weight.detach() for name, weight in model.named_parameters()}}
            each = torch.func.vmap(torch.func.grad(loss_of), (None, 0, None))(weights, X[:8], float(step != {due}))
            for name, weight in model.named_parameters():
                weight.grad = each[name].mean(0)  # guilty
            optimizer.step()
    """)
    if due == 99:
        assert ran.report["status"] == "unwatched" and "torch.func" in ran.stderr
    else:
        assert_blames(ran, "unknown", fix=False, step=4, phase="update")


def test_a_run_that_blew_up_at_once_and_lingered_is_divergence(job):
    ran = job.run(SCRIPTS / "run_blew_up_at_once.py")
    assert (ran.finding["cause"], ran.finding["onset"]["step"]) == ("divergence", 0) and ran.finding["step"] > 10


def test_a_mask_that_weight_decay_spoiled_is_not_said_to_have_begun_as_nan(job):
    ran = job.run(SCRIPTS / "mask_weight_decay_spoiled.py")
    assert_blames(ran, "state", step=1)
    assert "was not finite before training began" in ran.finding["summary"]


def test_a_mask_multiplied_by_infinity_is_math(job):
    ran = job.run(SCRIPTS / "mask_multiplied_by_infinity_math.py")
    assert_blames(ran, "math", "mul")
    assert "bias = (x < -1) * -1e9" in ran.working_fixes[0]


@pytest.mark.parametrize(("kind", "least"), [("int", "1"), ("float", "1e-8")])
def test_a_python_number_that_is_zero_is_guarded_and_may_be_the_batchs(job, kind, least):
    ran = job.run(f"""
        model = mlp()
        def loss_of(step, x, y):
            count = {kind}((y == 2).sum())
            return (F.cross_entropy(model(x), y, reduction="none") * (y == 2)).sum() / count  # guilty
        train(model, loss_of)
    """)
    assert_blames(ran, "math", "div", confidence="possible")
    assert f"/ max(count, {least})" in ran.working_fixes[0]


def test_data_is_only_possible_if_no_sample_was_ever_sound(job):
    ran = job.run(SCRIPTS / "data_only_possible_if.py")
    assert_blames(ran, "data", "log", step=0, confidence="possible")


def test_a_causal_mask_that_hides_the_diagonal_is_no_fault_of_a_sample(job):
    ran = job.run(SCRIPTS / "causal_mask_hides_diagonal.py")
    assert_blames(ran, "math", "softmax", step=0)


@pytest.mark.parametrize("temperature", ["torch.tensor(1 - step / 4)", "table[step]", "(2 * table[step]).sqrt()"])
def test_a_schedule_that_reaches_zero_is_not_data(job, temperature):
    ran = job.run(f"""
        model, table = mlp(), torch.linspace(1, 0, 5).square()
        train(model, lambda step, x, y: F.cross_entropy(model(x) / {temperature}, y))  # guilty
    """)
    assert_blames(ran, "math", "div", step=4, confidence="possible")


@pytest.mark.parametrize(
    "loss",
    [
        "sum(losses[i] / areas[step, i] for i in range(8))",
        "losses.sum() / areas[step].min()",
        "losses.sum() / torch.tensor(int(areas[step].min()))",
    ],
    ids=["a sample's own", "made of many", "an integer"],
)
def test_a_single_number_of_the_batch_is_data(job, loss):
    ran = job.run(f"""
        model, areas = mlp(), torch.ones(12, 8)
        areas[4, 3] = 0
        def loss_of(step, x, y):
            losses = F.cross_entropy(model(x), y, reduction="none")
            return {loss}  # guilty
        train(model, loss_of)
    """)
    assert_blames(ran, "data", "div", fix=False, step=4)


def test_a_divisor_from_the_data_does_not_prove_math_by_its_numerator(job):
    ran = job.run(SCRIPTS / "divisor_from_data_does.py")
    assert_blames(ran, "math", "div", phase="backward", confidence="likely", samples=[5])


@pytest.mark.parametrize(("scale", "flaw", "cause"), [(1000, "1", "precision"), (1, "1e9 ** next(strikes)", "unknown")])
def test_float16_gradients_that_overflow_as_they_add_up(job, scale, flaw, cause):
    ran = job.run(f"""
        import itertools
        model, strikes = nn.Linear(8, 3).half(), (int(count == 8) for count in itertools.count())
        optimizer = torch.optim.SGD(model.parameters(), 1e-9)
        model.bias.register_hook(lambda gradient: gradient * {flaw})
        for step in range(20):
            (model(X[:8].half()).float().sum() * {scale}).backward()  # guilty
        optimizer.step()
    """)
    assert_blames(ran, cause, fix=False, step=8, confidence="possible")
