"""What a device or a release refuses: float64, a forked child, the old switch for TF32."""

import json
import sys

import pytest
from harness import assert_blames, machine

ON_DEVICE = """
    from machine import device
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm, self.head = nn.Linear(8, {width}), nn.BatchNorm1d({width}), nn.Linear({width}, 3)
            self.seen = torch.zeros(3, device=device)
        def forward(self, x, step):
            h = self.head(F.dropout(self.norm(self.embed(x)), 0.5)) + self.head.bias.float()
            self.seen.copy_(h.detach()[0])
            h = h + torch.zeros(3, dtype=torch.float32, device=str(device)) + self.seen.tanh()
            return {formula}  # guilty
    model = Net().to(device)
    def loss_of(step, x, y):
        return F.nll_loss(model(x.to(device), step), y.to(device))
    train(model, loss_of, 6, torch.optim.SGD(model.parameters(), 1e-7))
"""
OVERFLOW = "(h + 100 * (step == 4)).exp().log()"


@pytest.fixture
def narrow_job(job):
    return job.write(machine(float64=False), "machine.py", prelude="")


@pytest.mark.parametrize("width", [16, 40_000], ids=["small", "large_weights"])
def test_an_overflow_is_widened_on_the_cpu(narrow_job, width):
    ran = narrow_job.run(ON_DEVICE.format(width=width, formula=OVERFLOW))
    assert_blames(ran, "precision", "exp", fix=False, step=4)
    widened = next(each for each in ran.finding["experiments"] if each["name"] == "float64")
    assert "on the CPU" in widened["detail"]
    assert not any("float64" in fix["summary"] for fix in ran.finding["fixes"])
    # With the same dropout, it is the loss that the formula stands for.
    stable = narrow_job.write(ON_DEVICE.format(width=width, formula="h + 100 * (step == 4)")).unwatched()
    assert f"loss {float(stable.stdout.splitlines()[4].split()[-1]):.4g};" in widened["detail"]


def test_bad_math_stays_bad_on_the_cpu(narrow_job):
    source = ON_DEVICE.format(width=16, formula="(h.abs() * (step != 4)).sqrt() + torch.ones(3, dtype=torch.float32)")
    ran = narrow_job.run(source.replace("return F.nll", "with device: return F.nll"))
    assert_blames(ran, "math", "sqrt", step=4)
    assert ran.outcomes["float64"] == "nonfinite"


def test_a_remedy_in_float64_is_withdrawn(narrow_job):
    remedy = {"action": "widen", "summary": "Widen", "framework": "torch", "dtype": "float64", "modules": "head"}
    (narrow_job.folder / "remedies.json").write_text(json.dumps({"format": 1, "remedies": [remedy]}))
    ran = narrow_job.run(ON_DEVICE.format(width=16, formula="h"), "--remedies", "remedies.json")
    assert ran.status == 0 and "has no float64" in str(ran.report["notes"]), ran.stderr


def test_a_child_forked_after_the_device_has_started_is_watched(job):
    source = """
    import os
    from machine import device
    with torch.no_grad():
        mlp().to(device)(X.to(device))
    if os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    model = mlp()
    train(model, lambda step, x, y: (model(x) * (step != 2)).abs().sqrt().mean())  # guilty
    """
    assert_blames(job.write(machine(), "machine.py", prelude="").run(source), "math", "sqrt", step=2)


# The flags are the same in a build without CUDA. Each setting gets a process, since some cannot be undone.
TF32_OFF = """
import os, torch
from torch import backends
from whynan.probe.core.trace.graph import Op, Value
from whynan.probe.torch.diagnose.experiments.kernels import switches_for

FLAGS = {"mm": backends.cuda.matmul, "convolution": backends.cudnn.conv, "cudnn_rnn": backends.cudnn.rnn}
for setting in (
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "backends.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'tf32'",
):
    if os.fork():
        assert not os.wait()[1], setting
        continue
    exec(setting)
    for name, flags in FLAGS.items():
        op = Op(0, name, "forward", [Value((), "float32")], "", device="cuda:0")
        with switches_for(op)["tf32_off"].apply():
            assert flags.fp32_precision != "tf32", name
        assert flags.fp32_precision == "tf32", name
    assert "medium" not in setting or torch.get_float32_matmul_precision() == "medium"
    os._exit(0)
"""


def test_tf32_is_off_however_it_was_turned_on(cold_job):
    ran = cold_job.execute(sys.executable, "-c", TF32_OFF)
    assert ran.status == 0, ran.stderr
