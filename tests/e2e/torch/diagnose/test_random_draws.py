"""A fault that the step's own random numbers bring about is not laid on the data set."""

from pathlib import Path

import pytest
from harness import assert_blames

SCRIPTS = Path(__file__).with_name("scripts")

DRAWN = """
    model, sigmas = mlp(8), torch.linspace(0, 1, 41).square()
    def draw(x):
        return {draw}
    def loss_of(step, x, y):
        {batch}
        drawn = {here}
        return {loss}  # guilty
    train(model, loss_of, 100)
"""
MASK = "(torch.rand(x.shape) < 0.4).float()"
MASKED_MEAN = "(((model(x * (1 - drawn)) - x).square() * drawn).sum(1) / drawn.sum(1)).mean()"


def run(job, draw, loss, batch="", here=None):
    return job.run(DRAWN.format(draw=draw, loss=loss, batch=batch, here=here or draw))


@pytest.mark.parametrize(
    ("draw", "loss", "op"),
    [
        (MASK, MASKED_MEAN, "div"),
        ("torch.bernoulli(torch.full_like(x, 0.4))", MASKED_MEAN, "div"),
        ("torch.empty(8, 8).uniform_() < 0.03", "F.mse_loss(model(x)[drawn], x[drawn])", "mse_loss"),
        ("sigmas[torch.randint(40, (8, 1)) + (step < 2)]", "(model(x + drawn) - x / drawn).square().mean()", "div"),
        ("1 + 0.3 * torch.randn_like(x)", "model(x * drawn.sqrt()).square().mean()", "sqrt"),
    ],
    ids=["a mask", "bernoulli", "an empty selection", "a time step", "noise"],
)
def test_a_singular_draw_is_math(job, draw, loss, op):
    ran = run(job, draw, loss)
    assert_blames(ran, "math", op, confidence="likely")
    assert f"random numbers drawn at train.py:{ran.finding['line'] - 1}," in ran.finding["summary"]
    assert not any("data set" in fix["summary"] for fix in ran.finding["fixes"])


@pytest.mark.parametrize(
    "doubt", [{"batch": "x = torch.randn(8, 8)"}, {"here": "draw(x)"}], ids=["all is drawn", "drawn in data code"]
)
def test_a_draw_that_may_be_made_up_data_is_only_possibly_data(job, doubt):
    ran = run(job, MASK, MASKED_MEAN, **doubt)
    assert_blames(ran, "data", "div", confidence="possible")
    assert "Unless they are your data" in ran.finding["summary"]


@pytest.mark.parametrize(
    "divisor",
    [
        "X[torch.randint(256, (8,))][:, :1]",
        "(1 + torch.rand(8, 1)) * x[:, :1]",
        "sigmas[1 + y - (x[:, 0] == 0).long()]",
    ],
    ids=["drawn from the data", "noise on the data", "a table that the data picks from"],
)
def test_data_behind_a_draw_is_still_data(job, divisor):
    source = DRAWN.format(draw=0, batch="", here=divisor, loss="(model(x) - 1 / drawn.view(8, 1)).mean()")
    ran = job.run("    X[12::50, 0], Y[12::50] = 0, 0\n" + source)
    assert_blames(ran, "data", "reciprocal", confidence="likely")


def test_a_table_that_was_built_with_an_infinity_is_no_fault_of_the_sample_that_reads_it(job):
    ran = job.run(SCRIPTS / "table_was_built_with_infinity.py")
    assert_blames(ran, "math", "div")
