"""A NaN that the step itself makes of a Python number or an array was not there before the step."""

from pathlib import Path

import pytest
from harness import assert_blames

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.mark.parametrize("line", ["x[2, 1] = math.nan", "x[2, 1] = math.inf", "x[torch.arange(8) == 2] = math.nan"])
def test_a_number_assigned_to_the_batch_is_data(job, line):
    ran = job.run(f"""
        model = mlp()
        def loss_of(step, x, y):
            if step == 3:
                {line}  # guilty
            return F.cross_entropy(model(x), y)
        train(model, loss_of)
    """)
    assert_blames(ran, "data", step=3, samples=[2])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("h[2] = math.nan", "math"),
        ("h = h * torch.from_numpy(numpy.log(-h.detach().abs().numpy()))", "unknown"),
        ("h = h * torch.from_numpy(1 / numpy.zeros(3, 'f'))", "unknown"),
        ("h = h + torch.tensor([0, math.nan, 0])", "unknown"),
    ],
)
def test_what_a_module_makes_is_not_state(job, line, cause):
    ran = job.run(f"""
        import numpy
        class Net(nn.Linear):
            def forward(self, x, due):
                h = super().forward(x)
                if due:
                    {line}  # guilty
                return h
        model = Net(8, 3)
        train(model, lambda step, x, y: F.cross_entropy(model(x, step == 3), y))
    """)
    assert_blames(ran, cause, fix=False, step=3)


def test_an_assigned_mask_is_laid_on_the_sample_that_chose_it(job):
    ran = job.run(SCRIPTS / "assigned_mask_laid_on_sample.py")
    assert_blames(ran, "data", "softmax", samples=[2])
