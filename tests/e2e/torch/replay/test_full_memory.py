"""A job is sized to fill its device, mostly with activations. The experiments have to fit beside it."""

import pytest
from harness import assert_blames

pytestmark = pytest.mark.slow

LIMITS = {
    "cpu": """
    import psutil, resource
    size = lambda: psutil.Process().memory_info().vms
    limit = lambda most: resource.setrlimit(resource.RLIMIT_AS, (int(most),) * 2)
    """,
    "cuda": """
    size = torch.cuda.memory_allocated
    limit = lambda most: torch.cuda.set_per_process_memory_fraction(most / torch.cuda.mem_get_info()[1])
    """,
}
# There is room for 1.5 times the activations of a sound step.
FULL = """
    class Block(nn.Linear):
        def forward(self, h):
            return h + super().forward(h).tanh().sigmoid()
    class Net(nn.Sequential):
        def forward(self, x, gains, order):
            h = self[0](x)
            {first}
            for block in list(self)[1:]:
                h = block(h)
            {last}
            return h.float().mean((1, 2))
    model = Net(nn.Linear(8, 16), *(Block(16, 16) for _ in range(24))).to("{device}", torch.{dtype})
    x, optimizer = torch.randn(16, 8192, 8).to("{device}", torch.{dtype}), torch.optim.SGD(model.parameters(), 1e-4)
    for step in range(4):
        gains, idle = torch.ones(16, 1, 1).to("{device}", torch.{dtype}), size()
        gains[11] = {gain} if step == 3 else 1
        loss = model(x, gains, torch.arange(16, device=x.device)).mean()
        if step == 2:
            limit(idle + 1.5 * (size() - idle))
        {look}
        loss.backward()
        optimizer.step()
"""
RETURNING = {"MALLOC_MMAP_THRESHOLD_": "65536"}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, cold_job):
    if request.param == "cuda":
        request.getfixturevalue("needs_cuda")

    def run_full(dtype, gain, first="pass", last="pass", look="pass"):
        source = FULL.format(device=request.param, dtype=dtype, gain=gain, first=first, last=last, look=look)
        return cold_job.run(LIMITS[request.param] + source, "--budget=250", environment=RETURNING)

    return run_full


@pytest.mark.parametrize("look", ["pass", "loss.item()"])
def test_an_overflow_in_the_forward_pass(run, look):
    ran = run("half", 300, last="h = (h * gains).square().sqrt()  # guilty", look=look)
    assert_blames(ran, "precision", "pow", fix=False, step=3)


def test_a_singular_derivative(run):
    ran = run("float", 0, first="h = ((h.abs() + 1) * gains).sqrt()  # guilty")
    assert_blames(ran, "math", "sqrt", confidence="proven", samples=[11])
    assert "2 of 16 samples" in ran.stderr


def test_an_underflow_that_breaks_a_derivative(run):
    ran = run("float", 1e-30, first="h = ((h.abs() + 1) * gains).square().sqrt()  # guilty")
    assert_blames(ran, "precision", "sqrt", confidence="likely")
    assert "2 of 16 samples" in ran.stderr and "did not fit" in ran.stderr


def test_a_fault_that_only_the_few_samples_have_does_not_count(run):
    first = "h = ((h.abs() + 1) * gains).square().sqrt()  # guilty"
    ran = run("float", 1e-30, first=f"h = h + (h[:, :1, :1].square() * (len(h) > 2)).sqrt(); {first}")
    assert ran.outcomes["float64"] == "not_run" and ran.finding["confidence"] == "possible", ran.stderr


def test_an_index_of_a_sample_that_was_cut_trips_no_assertion_in_a_kernel(run):
    ran = run("float", 0, first="h = ((h[order].abs() + 1) * gains).sqrt()  # guilty")
    assert_blames(ran, "math", "sqrt", confidence="possible")
