"""The numbers that a sound step records."""

import json

import pytest
from harness import assert_blames

EVERY_LAYOUT = """
    torch.set_num_threads({threads})
    weights = [
        torch.randn(300, 301), torch.randn(7), torch.randn(()), torch.randn(0, 3), torch.randn(300, 400).t(),
        torch.randn(90_000)[1::2], torch.randn(90_001)[1:],
        torch.randn(8, 8, 32, 32).contiguous(memory_format=torch.channels_last), torch.randn(40_000).double(),
    ]
    weights = [nn.Parameter(weight) for weight in weights]
    optimizer = torch.optim.SGD(weights, 0.1)
    norm = lambda tensors: math.hypot(*(tensor.detach().double().norm().item() for tensor in tensors))
    expected = []
    for step in range(3):
        optimizer.zero_grad()
        sum(weight.sin().sum() for weight in weights).backward()
        expected.append([norm(weight.grad for weight in weights), norm(weights)])
        optimizer.step()
    print(__import__("json").dumps(expected))
"""


@pytest.mark.parametrize("threads", [1, 2])
def test_norms_are_right_for_every_layout(job, threads):
    ran = job.run(EVERY_LAYOUT.format(threads=threads))
    gradients, weights = zip(*json.loads(ran.stdout), strict=True)
    assert ran.report["history"]["gradient_norm"] == pytest.approx(gradients, rel=1e-4)
    assert ran.report["history"]["weight_norm"] == pytest.approx(weights, rel=1e-4)


def test_the_last_value_of_a_large_gradient_is_read(job):
    source = """
    weight = nn.Parameter(torch.ones(100_003))
    weight.data[-1] = 0
    optimizer = torch.optim.SGD([weight], 0.1)
    weight.square().sqrt().sum().backward()  # guilty
    optimizer.step()
    """
    assert_blames(job.run(source), "math", "sqrt")
