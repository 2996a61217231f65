"""An optimizer's own rule, replayed without the weight that it overwrote."""

import pytest
from harness import assert_blames

OWN_RULE = """
    class Rule(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            rate = torch.tensor(self.param_groups[0]["lr"])
            for p in self.param_groups[0]["params"]:
                {first}
                {second}
    model = mlp()
    optimizer = Rule(model.parameters(), {{"lr": 0.03}})
    def loss_of(step, x, y):
        optimizer.param_groups[0]["lr"] = 0.03 - 0.007 * step
        return F.cross_entropy(model(x), y)
    {setup}
    train(model, loss_of, 8, optimizer)
"""


@pytest.mark.parametrize("scale", ["p.norm()", "p.std()"])
def test_a_division_by_the_weights_own_size_is_not_blamed_for_a_later_fault(job, scale):
    first, second = f"push = p.grad / {scale}", "p.sub_(0.01 * push * rate.sqrt())  # guilty"
    ran = job.run(OWN_RULE.format(first=first, second=second, setup=""))
    assert_blames(ran, "math", "sqrt", step=5, phase="update")


def test_a_weight_that_really_was_zero_is_replayed_as_zero(job):
    first, second = "push = p.grad / p.norm()  # guilty", "p.sub_(rate * push)"
    ran = job.run(OWN_RULE.format(first=first, second=second, setup="nn.init.zeros_(model[0].bias)"))
    assert_blames(ran, "math", "div", step=0, phase="update")
