"""Steps that compute in eight bits."""

import pytest
from harness import assert_blames

LINEAR = """
    X, Y = X.to("{device}"), Y.to("{device}")
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, h):
            left = h.to(torch.float8_e5m2)  {cast}
            right, one = torch.eye(16, device=h.device).to(torch.float8_e4m3fn).t(), h.new_ones(())
            return torch._scaled_mm(left, right, one, one, out_dtype=torch.float32)
        backward = staticmethod(lambda context, gradient: gradient)
    model = nn.Linear(8, 16).to(X.device)
    def loss_of(step, x, y):
        h = Product.apply(model(x.repeat(2, 1)).exp() * ({gain} if step == 5 else 1))
        return h.log().mean()  {logarithm}
    train(model, loss_of)
"""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("needs_cuda")
    return request.param


def test_an_overflow_is_laid_on_the_cast(job, device):
    ran = job.run(LINEAR.format(device=device, gain=1e5, cast="# guilty", logarithm=""))
    assert_blames(ran, "precision", "to_copy", fix=False, step=5, confidence="possible")
    assert "57344" in ran.finding["summary"]


def test_an_underflow_is_not_said_to_happen_in_any_dtype(job, device):
    source = LINEAR.replace("torch._scaled_mm(left, right, one, one, out_dtype=torch.float32)", "left.float()")
    ran = job.run(source.format(device=device, gain=1e-9, cast="", logarithm="# guilty"))
    assert_blames(ran, "math", "log", fix=False, confidence="possible")
    assert ran.outcomes["float64"] == "not_run"
