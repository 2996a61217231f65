"""Weights and optimizer slots that went bad between steps."""

import pytest
from harness import assert_blames

BETWEEN_STEPS = """
    import copy
    model = mlp()
    teacher, optimizer = copy.deepcopy(model).requires_grad_(False), torch.optim.SGD(model.parameters(), 1e-2)
    weight = model[0].weight
    for step in range(10):
        x, y = batch(step)
        (F.cross_entropy(model(x), y) + F.mse_loss(model(x), teacher(x))).backward()
        optimizer.step()
        with torch.no_grad():
            {before}
            {guilty}  # guilty
            {after}
        optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("before", "guilty", "after", "op"),
    [
        ("weight[3] *= step != 4", "weight.div_(weight.norm(dim=1, keepdim=True))", "", "div"),
        ("g = weight.grad * (step != 4)", "push = 0.05 * g / g.norm()", "weight.add_(push)", "div"),
        ("", "m = torch.tensor(3.0 - step).sqrt() / 3", "teacher[0].weight.mul_(m).add_(weight * (1 - m))", "sqrt"),
    ],
    ids=["renormalised", "pushed along its gradient", "a moving average"],
)
def test_a_weight_that_the_script_spoiled_is_traced_to_that_arithmetic(job, before, guilty, after, op):
    ran = job.run(BETWEEN_STEPS.format(before=before, guilty=guilty, after=after))
    assert_blames(ran, "state", op, step=5, spoiled_at_step=4)
    assert ran.working_fixes[0].startswith("Keep the")


def test_a_bad_value_that_was_copied_into_a_weight_is_blamed_on_no_arithmetic(job):
    before = "saved = weight.clone(); saved.numpy()[3] *= math.nan if step == 4 else 1"
    ran = job.run(BETWEEN_STEPS.format(before=before, guilty="weight.copy_(saved)", after=""))
    assert_blames(ran, "state", "copy_", step=5, spoiled_at_step=None)


@pytest.mark.parametrize(("rule", "slot"), [("Adam", "exp_avg_sq"), ("RMSprop", "square_avg"), ("Adagrad", "sum")])
def test_a_negative_second_moment_from_a_checkpoint_is_state(job, rule, slot):
    ran = job.run(f"""
        model = mlp()
        first, resumed = (torch.optim.{rule}(model.parameters(), 1e-2) for _ in range(2))
        train(model, lambda step, x, y: F.cross_entropy(model(x), y), 3, first)
        saved = first.state_dict()
        saved["state"][0]["{slot}"].neg_()
        resumed.load_state_dict(saved)
        F.cross_entropy(model(X), Y).backward()
        resumed.step()  # guilty
    """)
    assert_blames(ran, "state", "sqrt", step=3)
    assert slot in ran.finding["summary"]


@pytest.mark.parametrize(("slot", "value"), [("exp_avg_sq", "-1"), ("exp_avg", "math.nan")])
def test_a_bad_checkpoint_that_a_run_rolls_back_to_is_state(job, slot, value):
    ran = job.run(f"""
        import copy
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        train(model, lambda step, x, y: F.cross_entropy(model(x), y), 3, optimizer)
        saved = copy.deepcopy(optimizer.state_dict())
        saved["state"][0]["{slot}"].numpy()[2] = {value}
        optimizer.load_state_dict(saved)
        F.cross_entropy(model(X), Y).backward()
        optimizer.step()  # guilty
    """)
    assert_blames(ran, "state", step=3)
    assert slot in ran.finding["summary"]
