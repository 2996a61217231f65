"""Kernels that write through a tensor's address, as Triton's and extensions' do. PyTorch shows no op for them."""

import json
from functools import partial
from pathlib import Path

import pytest
from harness import assert_blames, assert_healed, assert_untouched, machine

SCRIPTS = Path(__file__).with_name("scripts")

KERNELS = {
    "cpu": """
    import ctypes, numpy as np
    np.seterr(all="ignore")
    def raw(tensor):
        memory = (ctypes.c_char * (tensor.numel() * tensor.element_size())).from_address(tensor.data_ptr())
        return np.frombuffer(memory, str(tensor.dtype).removeprefix("torch."))
    def multiply(left, right, out):
        raw(out)[:] = raw(left) * np.resize(raw(right), left.numel())
    """,
    "cuda": """
    import triton, triton.language as tl
    @triton.jit
    def product(left, right, out, count, period):
        at = tl.arange(0, 256)
        tl.store(out + at, tl.load(left + at, at < count) * tl.load(right + at % period, at < count), at < count)
    def multiply(left, right, out):
        product[(1,)](left, right, out, left.numel(), right.numel())
    X, Y = X.cuda(), Y.cuda()
    """,
}
MODEL = """
    def times(left, right, allocate=torch.empty_like):
        left, out = left.contiguous(), allocate(left.contiguous())
        multiply(left, right.contiguous(), out)
        return out.detach()
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, h, weight):
            context.save_for_backward(h, weight)
            return times(h, weight, {allocate})
        @staticmethod
        def backward(context, gradient):
            h, weight = context.saved_tensors
            return times(gradient, weight), times(gradient, h).sum(0)
    scale = Scale.apply
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last, self.weight = nn.Linear(8, 16), nn.Linear(16, 3), nn.Parameter(torch.ones(16) * 300)
        def forward(self, x, due):
            h = self.first(x)
            {line}
            return self.last(h.tanh() if {bounded} else h / 300)
    model = Net().to(X.device, torch.{dtype})
    def loss_of(step, x, y):
        return F.cross_entropy(model(x.to(torch.{dtype}), step == 5).float(), y)
    train(model, loss_of, optimizer=torch.optim.SGD(model.parameters(), 1e-3))
"""
PLAIN = "h = scale(h, self.weight)"
OVERFLOWING = "h = scale(h * (1000 if due else 1), self.weight)  # guilty"


def script(device, line, before="pass", allocate="torch.empty_like", dtype="float32", bounded=False):
    return f"{KERNELS[device]}{before}\n{MODEL.format(line=line, allocate=allocate, dtype=dtype, bounded=bounded)}"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def source(request):
    if request.param == "cuda":
        request.getfixturevalue("needs_cuda")
    return partial(script, request.param)


def test_a_healthy_run_is_untouched(job, source):
    assert_untouched(job, source(PLAIN), steps=12)


@pytest.mark.parametrize("allocate", ["torch.empty_like", "torch.zeros_like"])
def test_a_nan_of_the_batch_is_followed_through(job, source, allocate):
    ran = job.run(source(PLAIN, "X[43, 2] = math.nan", allocate))
    assert (ran.finding["cause"], ran.finding["confidence"], ran.finding["samples"]) == ("data", "proven", [3])
    assert "Scale" in [each["op"] for each in ran.finding["path"]]
    assert "kernels that are not PyTorch's" in ran.stderr  # a capsule would run the step without them


def test_a_bad_gradient_is_followed_back_through(job, source):
    ran = job.run(source("h = h + scale(h.abs() * (not due), self.weight).sqrt()  # guilty"))
    assert_blames(ran, "math", "sqrt", phase="backward", step=5, confidence="proven")


def test_its_own_overflow_is_laid_on_the_function_and_widened_with_its_weight(job, source):
    ran = job.run(source(OVERFLOWING, dtype="half"))
    assert_blames(ran, "precision", "Scale", fix=False, step=5, confidence="proven")
    assert ran.outcomes.get("cpu", "not_run") == "not_run"


def test_its_overflow_is_healed(job, source):
    ran = job.run(source(OVERFLOWING.replace("1000", "400"), dtype="half"), "--heal")
    assert_healed(ran, "widen")
    assert "nan" not in ran.stdout


def test_a_widening_that_it_cannot_take_is_withdrawn_and_training_goes_on(job, source):
    remedy = {"action": "widen", "framework": "torch", "summary": "", "edit": "", "dtype": "float32", "modules": "*"}
    job.write(json.dumps({"format": 1, "remedies": [remedy]}), "remedies.json", prelude="")
    before = "kept = torch.empty(8, 16, dtype=torch.half, device=X.device)"
    ran = job.run(source(PLAIN, before, "lambda _: kept", "half"), "--remedies", "remedies.json")
    assert (ran.status, ran.stdout) == (0, job.unwatched().stdout), ran.stderr
    assert ran.report["notes"][0].startswith("An upcast was withdrawn at step 0")


def test_its_derivative_is_blamed_for_its_own_overflow(job, source):
    line = f"{PLAIN}  # guilty\n            h.register_hook(lambda gradient: gradient + 1000 * due)"
    assert_blames(job.run(source(line, dtype="half", bounded=True)), "precision", "Scale", fix=False, phase="backward")


def test_no_kernel_is_told_that_a_narrow_tensor_is_wide(job, source):
    before = "kept = torch.empty(8, 16, dtype=torch.half, device=X.device)"
    ran = job.run(source(OVERFLOWING, before, "lambda _: kept", "half"))
    assert_blames(ran, "unknown", "Scale", fix=False)
    assert ran.outcomes["float32"] == "not_run"


def test_a_kernel_outside_any_function_is_not_taken_for_unwritten_memory(job, source):
    ran = job.run(source("h = h + times(h.detach(), torch.full_like(h, math.nan if due else 1))  # guilty"))
    assert_blames(ran, "unknown", fix=False)
    assert "cannot see into" in ran.finding["summary"]


def test_a_fused_optimizer_is_not_said_to_have_found_the_weight_spoiled(job, source):
    before = """class Fused(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                multiply(weight, torch.full_like(weight, math.nan), weight)
    torch.optim.SGD = Fused"""
    finding = job.run(source(PLAIN, before)).finding
    assert (finding["cause"], finding["phase"]) == ("unknown", "update") and "cannot see into" in finding["summary"]


def test_the_audit_says_that_it_did_not_check_them(job):
    job.write(machine(), "machine.py", prelude="")
    ran = job.run(script("cpu", PLAIN, "from machine import device; X, Y = X.to(device), Y.to(device)"), "--audit")
    assert ran.report["status"] == "healthy" and ran.report["notes"][0].endswith("not checked: Scale."), ran.stderr


def test_a_function_that_computes_in_numpy_is_not_taken_for_a_constant(job):
    source = SCRIPTS / "function_computes_in_numpy.py"
    assert_blames(job.run(source), "math", "Log", fix=False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_gradient_is_followed_through_flex_attention(job, request, device):
    if device == "cuda":
        request.getfixturevalue("needs_cuda")
    source = f"""
        from torch.nn.attention import flex_attention as flex
        flex._validate_device = lambda *tensors: None  # PyTorch refuses the backward pass on a CPU, where it works
        attend = {"torch.compile" * (device == "cuda")}(flex.flex_attention)
        h = mlp(16).to("{device}")(X.to("{device}"))[None, None]
        attend(h, h + 1, (h * 0).sqrt()).mean().backward()  # guilty
    """
    assert_blames(job.run(source), "math", "sqrt", phase="backward")
