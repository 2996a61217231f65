"""Meta-learning and hypernetworks: a module runs on weights that the script has computed."""

from pathlib import Path

import pytest
from harness import assert_blames, assert_untouched

SCRIPTS = Path(__file__).with_name("scripts")

LOOP = """
    model = mlp()
    def inner_update(weights, loss):
        gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        steps = [gradient / gradient.norm() for gradient in gradients]  # guilty
        return {{name: weight - 0.1 * step for (name, weight), step in zip(weights.items(), steps)}}
    {runner}
    def loss_of(step, x, y):
        weights = dict(model.named_parameters())
        adapted = inner_update(weights, F.cross_entropy(run_with(weights, x * (step != {bad_step})), y))
        return F.cross_entropy(run_with(adapted, x), y)
    train(model, loss_of, 8)
"""
RUNNERS = {
    "functional_call": """
    def run_with(weights, x):
        return torch.func.functional_call(model, weights, (x,))
    """,
    "a clone's parameters": """
    clone = mlp()
    def run_with(weights, x):
        for path, weight in weights.items():
            clone[int(path[0])]._parameters[path[2:]] = weight.clone()
        return clone(x)
    """,
    "attributes": """
    clone = mlp()
    del clone[0].weight, clone[0].bias, clone[2].weight, clone[2].bias
    def run_with(weights, x):
        for path, weight in weights.items():
            setattr(clone[int(path[0])], path[2:], weight.clone())
        return clone(x)
    """,
}


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_fault_in_the_inner_update_is_found_there(job, runner):
    ran = job.run(LOOP.format(runner=RUNNERS[runner], bad_step=5))
    assert_blames(ran, "math", "div", step=5, confidence="proven")


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_healthy_run_is_untouched_and_is_not_warned_of_gradients(job, runner):
    ran = assert_untouched(job, LOOP.format(runner=RUNNERS[runner], bad_step=99), steps=8)
    assert "Warning" not in ran.stderr


def test_a_frozen_weight_that_is_lent_to_a_module_is_no_data(job):
    ran = job.run(SCRIPTS / "frozen_weight_lent_to_module.py")
    assert_blames(ran, "state", step=5, tensor="0.bias")


@pytest.mark.slow
def test_functional_call_compiles_whole(job):
    source = SCRIPTS / "functional_call_compiles_whole.py"
    assert_untouched(job, source, steps=3)


def test_the_second_derivative_of_abs_is_traced(job):
    ran = job.run(SCRIPTS / "second_derivative_abs_traced.py")
    assert_blames(ran, "math", "pow", fix=False, step=5, phase="backward")
