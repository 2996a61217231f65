"""Adam on a large model on the CPU: the weights go unread only while they cannot have gone bad."""

import math

import pytest
import torch
from harness import assert_untouched, machine
from hypothesis import given, settings
from hypothesis import strategies as st

from whynan.probe.torch.leeway import longest_step

TRAINING = """
    model = nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 3))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
    weight, group, steps = model[2].weight, optimizer.param_groups[0], 8
    {setup}
    for step in range(steps):
        x, y = batch(step)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x.to(weight)), y.to(weight.device))
        loss.backward()
        {before_update}
        optimizer.step()
        {after_update}
        print(repr(loss.item()))
"""
WEIGHTS_READ = """
    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name == "read" and "_whynan_probe" in frame.f_globals["__name__"]:
            if any(tensor is weight for tensor in frame.f_locals["tensors"]):
                print("read", step)
    sys.setprofile(note)
"""
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach={})"


def training(setup="", before_update="", after_update=""):
    return TRAINING.format(setup=setup, before_update=before_update, after_update=after_update)


def steps_read(job, setup="", before_update=""):
    ran = job.run(WEIGHTS_READ + training(f"steps = 20; {setup}", before_update))
    assert ran.report["status"] == "healthy", ran.stderr
    return sorted({int(line.split()[1]) for line in ran.stdout.splitlines() if line.startswith("read")})


@pytest.mark.parametrize("before_update", ["", CLIP.format(True), CLIP.format(False), "weight.grad.norm().item()"])
def test_small_steps_are_read_only_now_and_then(job, before_update):
    assert steps_read(job, before_update=before_update) == [0, 16, 19]  # the last is at exit


@pytest.mark.parametrize(
    "setup",
    [
        "group['lr'] = 1e-3",
        "optimizer = type('Own', (torch.optim.AdamW,), {})(model.parameters(), 1e-6)",
        "model.bfloat16()",
        "from machine import device; weight = model.to(device)[2].weight; "
        "optimizer = torch.optim.AdamW(model.parameters(), 1e-6)",
    ],
)
def test_large_steps_other_rules_narrow_weights_and_accelerators_are_read_at_each_step(job, setup):
    job.write(machine(), "machine.py", prelude="")
    assert steps_read(job, setup) == list(range(20))


@pytest.mark.parametrize(
    "fault",
    [
        "weight.grad[3, 3] = math.nan",
        "weight.grad.data.div_(0)",
        "weight.grad.mul_(torch.tensor(math.inf))",
        "weight.grad.numpy()[3, 3] = math.nan",
        "weight.grad = weight.grad / 0",
        "weight.grad.data = weight.grad / 0",
        "torch.div(weight.grad, 0, out=weight.grad.data)",
        "Spoiler()()",
        "thread = threading.Thread(target=lambda: weight.grad.div_(0)); thread.start(); thread.join()",
        "optimizer.register_step_pre_hook(lambda *_: Spoiler().forward())",
        "optimizer = Wrapper(model.parameters(), {})",
        "nn.utils.clip_grad_norm_(model.parameters(), math.nan)",
        "group['lr'] = math.nan",
        "group['weight_decay'] = math.inf",
        "group['betas'] = 0.9, math.nan",
        "optimizer.state[weight]['exp_avg_sq'].fill_(-1)",
        "optimizer.state[weight]['exp_avg'] = torch.full_like(weight, math.inf)",
    ],
)
def test_a_weight_that_is_spoiled_between_reads_is_still_caught_at_its_update(job, fault):
    helpers = """
    import threading
    class Spoiler(nn.Module):
        def forward(self):
            weight.grad.data.div_(0)
    class Wrapper(torch.optim.Optimizer):
        def step(self):
            weight.grad.data.div_(0)
            inner.step()
    """
    ran = job.run(helpers + training("inner = optimizer", f"if step == 5: {fault}"))
    assert (ran.finding["step"], ran.finding["phase"], len(ran.stdout.split())) == (5, "update", 5)


def test_an_eps_of_zero_is_not_trusted(job):
    ran = job.run(training("group['eps'] = 0.0; group['betas'] = 0.0, 1e-40", "if step >= 3: weight.grad.mul_(0)"))
    assert (ran.finding["step"], ran.finding["phase"]) == (3, "update")


@pytest.mark.parametrize("then", ["", "; torch.save(model.state_dict(), 'model.pt')"])
def test_a_slot_that_is_spoiled_without_a_trace_is_caught_before_its_weight_is_saved_or_trained(job, then):
    fault = "if step == 4: optimizer.state[weight]['exp_avg'].data[3, 3] = math.nan"
    ran = job.run(training(after_update=f"{fault}\n        if step == 5: pass{then}"))
    assert not (job.folder / "model.pt").exists()
    assert ran.finding["step"] == (5 if then else 6) and ran.finding["weights_hit"]
    assert ran.finding["cause"] in ("state", "unknown")


def test_a_healthy_run_is_untouched(job):
    assert_untouched(job, training(before_update=CLIP.format(None)), steps=8)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.floats(0, 0.95), st.floats(0.91, 0.9999), st.floats(0.8, 1.5), st.booleans())
def test_adam_never_steps_further_than_the_bound(first, second, growth, amsgrad):
    weight = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.Adam([weight], 1.0, (first, second), eps=1e-300, amsgrad=amsgrad)
    # Gradients that grow by this factor meet the bound in the end.
    worst = min(second / max(first, 1e-3), 10)
    for step in range(60):
        before, weight.grad = weight.detach().clone(), torch.tensor([growth**step, worst**step], dtype=torch.float64)
        optimizer.step()
        assert (weight.detach() - before).abs().max() <= longest_step(first, second) * (1 + 1e-9) < math.inf
