"""A model's NaN that comes back from NumPy, a list or `.grad` is not the data's."""

from pathlib import Path

import pytest
from harness import assert_blames, machine

SCRIPTS = Path(__file__).with_name("scripts")

TEACHER = """
    import numpy
    from machine import device
    class Teacher(nn.Linear):
        def forward(self, x):
            return (super().forward(x).abs() + self.shift.to(x.device)).log()  # guilty
    teacher, model = Teacher(8, 3).to(device), mlp().to(device)
    def loss_of(step, x, y):
        x, teacher.shift = x.to(device), torch.ones(8, 1)
        teacher.shift[5] = -99 if step == 3 else 1
        with torch.set_grad_enabled({in_graph}):
            made = teacher(x)
            target = {work}
        return (model(x) - target.to(device)).square().mean()
    train(model, loss_of, 5)
"""


def with_teacher(job, work, in_graph=False, on_device=False):
    job.write(machine() if on_device else "device = 'cpu'", "machine.py", prelude="")
    return job.run(TEACHER.format(work=work, in_graph=in_graph))


@pytest.mark.parametrize(
    ("work", "in_graph", "on_device"),
    [
        ("torch.from_numpy(made.detach().numpy())", True, False),
        ("torch.tensor(made.tolist())", False, False),
        ("torch.from_numpy(made.cpu().numpy().copy())", False, True),
    ],
)
def test_values_that_come_back_as_they_left_are_traced(job, work, in_graph, on_device):
    assert_blames(with_teacher(job, work, in_graph, on_device), "math", "log", step=3)


@pytest.mark.parametrize(
    ("work", "in_graph"),
    [
        ("torch.from_numpy(made.numpy() * 2)", False),
        ("torch.tensor(made.detach().numpy().sum(0))", True),
        ("torch.tensor([row.sum().item() for row in made])[:, None]", True),
        ("x[:, :3] * float(made.sum())", True),
        ("torch.full((8, 3), made.sum().item() / 2)", False),
    ],
)
def test_values_that_were_changed_on_the_way_get_no_cause(job, work, in_graph):
    ran = with_teacher(job, work, in_graph)
    assert (ran.finding["cause"], ran.finding["step"], ran.working_fixes) == ("unknown", 3, [])
    named = int(ran.finding["summary"].partition("train.py:")[2].partition(".")[0])
    assert "made" in (job.folder / "train.py").read_text().splitlines()[named - 1]


def test_a_later_op_on_a_models_output_is_known_by_its_bad_rows(job):
    source = SCRIPTS / "later_op_on_models_output.py"
    assert job.run(source).finding["cause"] == "unknown"


@pytest.mark.parametrize(
    "beside",
    ["model(x)[y == 7].mean().item()", "model(x).sum(0) * 0 / 0", "model(given).numpy()", "given.sum().item()"],
)
def test_bad_data_stays_data_beside_a_bad_metric(job, beside):
    source = f"""
        model, rows = mlp(), X.numpy().copy()
        rows[43, 2] = math.nan
        def loss_of(step, x, y):
            with torch.no_grad():
                given = torch.tensor(rows[step * 8 :][:8])
                {beside}
            return F.cross_entropy(model(torch.tensor(rows[step * 8 :][:8])), y)  # guilty
        train(model, loss_of)
    """
    assert_blames(job.run(source), "data", step=5, samples=[3], confidence="proven")


@pytest.mark.parametrize("gradient", ["noise.grad", "model[0].weight.grad[:8]"])
def test_a_gradient_of_zero_is_no_degenerate_sample(job, gradient):
    source = f"""
        model = mlp()
        def loss_of(step, x, y):
            noise = torch.zeros_like(x, requires_grad=True)
            model.zero_grad()
            (F.cross_entropy(model(x + noise), y) * (step != 2)).backward()
            direction = {gradient}.detach()
            direction = direction / direction.norm()  # guilty
            return F.cross_entropy(model(x + direction), y)
        train(model, loss_of)
    """
    assert_blames(job.run(source), "math", "div", step=5)
