"""A wrong kernel, a failing card, or the script's own fault."""

from pathlib import Path

import pytest
from harness import DEVICE_TRAINING, assert_blames, assert_untouched, machine, on_faulty_device

SCRIPTS = Path(__file__).with_name("scripts")


def run(job, fault, guilty="", *flags, source=DEVICE_TRAINING):
    return on_faulty_device(job, fault, guilty, source).watched(*flags)


def test_kernel_that_fails_on_large_inputs(job):
    ran = run(job, "if name == 'gelu': outputs[0][inputs[0] > 2.9] = math.nan", "F.gelu(h)")
    assert_blames(ran, "backend", "gelu", confidence="proven", device="npu:0")
    assert (ran.outcomes["op_on_device"], ran.outcomes["op_on_cpu"], ran.outcomes["cpu"]) == (
        "nonfinite",
        "finite",
        "finite",
    )
    assert "on the CPU" in ran.working_fixes[0]


def test_finite_garbage_is_caught_in_its_own_step(job):
    ran = run(job, "if name == 'native_layer_norm_backward': outputs[1][3] = 1e18", "self.norm(h)")
    assert_blames(ran, "backend", "native_layer_norm_backward", step=0, phase="backward", weights_hit=False)


def test_finite_garbage_that_overflows_steps_later_is_not_divergence(job):
    source = DEVICE_TRAINING.replace(
        "F.cross_entropy(model(x.to(device)), y.to(device))", "model(x.to(device)).square().mean()"
    )
    ran = run(job, "if name == 'gelu_backward': outputs[0] *= -300", "F.gelu(h)", source=source)
    assert_blames(ran, "backend", "gelu_backward", fix=False)
    assert ran.finding["step"] > 1


def test_finite_garbage_that_overflows_in_the_next_op(job):
    ran = run(job, "if name == 'addmm' and outputs[0].shape[1] == 24: outputs[0][2, :4] = 3e38", "self.embed(x)")
    assert_blames(ran, "backend", "addmm")


def test_wrong_kernel_in_the_optimizer(job):
    source = DEVICE_TRAINING.replace("torch.optim.SGD(model.parameters(), 0.2)", "torch.optim.Adam(model.parameters())")
    ran = run(job, "if name.startswith('addcdiv') and outputs[0].dim() == 2: outputs[0][0] = 1e12", source=source)
    assert (ran.finding["cause"], ran.finding["op"], ran.finding["phase"]) == ("backend", "addcdiv", "update")


@pytest.mark.parametrize("period", [3, 17, 401])
def test_fault_that_comes_and_goes(job, period):
    fault = f"if name == 'native_layer_norm' and calls % {period} == 11 % {period}: outputs[0][1, 1] = math.inf"
    ran = run(job, fault, "self.norm(h)")
    assert_blames(ran, "hardware", "native_layer_norm", fix=False, confidence="likely")
    assert ran.outcomes["poisoned_memory"] == "finite"


def test_flipped_bit_in_a_gradient_is_caught_in_its_own_step(job):
    fault = "if name == 'gelu_backward' and calls % 50 == 21: outputs[0].view(torch.int32)[0, 5] ^= 1 << 30"
    assert_blames(run(job, fault, "F.gelu(h)"), "hardware", "gelu_backward", step=20, weights_hit=False)


@pytest.mark.parametrize(
    ("when", "guilty", "cause"),
    [
        ("outputs[0].numel() == 192", "Net().to(device)", "backend"),
        ("outputs[0].shape == (8, 8) and calls % 29 == 0", "y.to(device))", "hardware"),
    ],
)
def test_damage_on_the_way_to_the_device_is_neither_state_nor_data(job, when, guilty, cause):
    ran = run(job, f"if name == 'transfer' and {when}: outputs[0][1, 1] = math.nan", guilty)
    assert_blames(ran, cause, "to_copy", fix=False)


def test_one_broken_gradient_that_never_recurs(job):
    fault = "if name == 'native_layer_norm_backward' and calls == 9: outputs[1][0] = 1e30"
    ran = run(job, fault, "self.norm(h)", "--budget", "6")
    assert_blames(ran, "hardware", "native_layer_norm_backward", step=8, confidence="possible")


def test_fault_that_never_recurs_is_unknown_and_not_hardware(job):
    ran = run(job, "if name == 'gelu' and calls == 9: outputs[0][0] = math.nan", "", "--budget", "6")
    assert (ran.finding["cause"], ran.outcomes["repeat"], ran.outcomes["audit"]) == ("unknown", "finite", "finite")


def test_leap_that_never_recurs_is_not_later_called_divergence(job):
    source = DEVICE_TRAINING.replace(
        "F.cross_entropy(model(x.to(device)), y.to(device))", "model(x.to(device)).square().mean()"
    )
    ran = run(job, "if name == 'gelu' and calls == 9: outputs[0][0] = 1e8", "", "--budget", "6", source=source)
    assert ran.finding["cause"] == "hardware"
    assert ran.finding["onset"]["updates"] == 8


def test_kernel_that_reads_freed_memory_is_not_hardware(job):
    fault = """
        if name == "full" and outputs:
            counts["poison"] = int(outputs[0].isnan().any())
        if name == "fill_" and outputs:
            counts["poison"] = int(outputs[0].isnan().any())
        if name == "gelu" and (counts.pop("poison", None) or (calls % 20 == 7 and not counts["poisoning"])):
            outputs[0][0] = math.nan
        counts["poisoning"] += name == "fill_" and bool(outputs) and bool(outputs[0].isnan().any())
    """
    ran = run(job, fault, "F.gelu(h)")
    assert_blames(ran, "backend", "gelu")
    assert ran.outcomes["poisoned_memory"] == "nonfinite"


@pytest.mark.parametrize("fault", ["pass", "if name == 'gelu' and calls == 7: outputs[0][0] = math.nan"])
def test_scripts_own_fault_stays_its_own(job, fault):
    source = DEVICE_TRAINING.replace(
        "model(x.to(device)), y", "(model(x.to(device)).sigmoid() - int(step == 5)).log(), y"
    )
    ran = run(job, fault, "y.to(device))", source=source)
    assert_blames(ran, "math", "log", step=5)
    assert ran.outcomes["cpu"] == "nonfinite"


@pytest.mark.slow
def test_a_step_too_slow_for_the_cpu_leaves_time_for_the_other_experiments(job):
    job.write(machine(), "machine.py", prelude="")
    source = SCRIPTS / "step_too_slow_for_cpu.py"
    ran = job.run(source, "--budget=20")
    assert_blames(ran, "math", "log", confidence="proven")
    assert (ran.outcomes["cpu"], ran.outcomes["float64"]) == ("not_run", "nonfinite")


@pytest.mark.slow
def test_the_audit_passes_over_an_op_that_would_outlast_it_and_says_so(job):
    job.write(machine(), "machine.py", prelude="")
    source = SCRIPTS / "audit_passes_over_op_would.py"
    (note,) = job.run(source, "--audit", "--budget=30").report["notes"]
    assert "addmm (too large)" in note and int(note.split()[1]) > 0


@pytest.mark.slow
def test_real_divergence_on_a_device_that_rounds_differently(job):
    source = DEVICE_TRAINING.replace(
        "F.cross_entropy(model(x.to(device)), y.to(device))", "model(x.to(device)).square().sum()"
    )
    job.write(machine(rounding=True), "machine.py", prelude="")
    ran = job.run(source)
    assert (ran.finding["cause"], ran.outcomes["audit"]) == ("divergence", "finite")


def test_several_bad_steps_are_compared(job):
    ran = job.run(
        SCRIPTS / "several_bad_steps_are_compared.py",
        "--no-stop",
    )
    assert [each["step"] for each in ran.finding["recurrence"]["examined"]] == [0, 3, 6, 9]
    assert all(part in ran.own_lines[-1] for part in ("the op log", "places [0]", "every 3 steps"))
    assert "can be normal again" in ran.finding["remarks"][0]


def test_condition_number_of_an_inverse(job):
    ran = job.run(SCRIPTS / "condition_number_inverse.py")
    assert ran.finding["condition"]["number"] == pytest.approx(1e30, rel=1e-3)
    assert "condition number 1e+30" in ran.stderr


def test_real_attention_kernel_is_switched(job):
    ran = job.run(SCRIPTS / "real_attention_kernel_switched.py")
    assert_blames(ran, "backend", "scaled_dot_product_attention_backward")
    assert "SDPBackend.MATH" in ran.working_fixes[0]


@pytest.mark.slow
def test_wrong_compiler_is_backend(job):
    ran = job.run(SCRIPTS / "wrong_compiler_backend.py")
    assert_blames(ran, "backend", step=4)
    assert "uncompiled" in ran.working_fixes[0]


MODELS = {
    "cnn": """nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Upsample(scale_factor=4), nn.Conv2d(2, 16, 3),
        nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 8, 3), nn.GroupNorm(2, 8), nn.Flatten(),
        nn.Linear(8, 3))""",
    "rnn": """nn.Sequential(nn.Unflatten(1, (4, 2)), Last(nn.LSTM(2, 16)), Last(nn.GRU(16, 4)), nn.Flatten(),
        nn.Linear(16, 3))""",
    "transformer": """nn.Sequential(nn.Linear(8, 128), nn.Unflatten(1, (4, 32)),
        nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True), nn.Flatten(), nn.Linear(128, 3))""",
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.slow
def test_audit_clears_a_sound_device(job, kind, dtype):
    job.write(machine(rounding=True), "machine.py", prelude="")
    ran = job.run(
        f"""
        from machine import device
        class Last(nn.Module):
            def __init__(self, layer):
                super().__init__()
                self.layer = layer
            def forward(self, x):
                return self.layer(x)[0]
        model = {MODELS[kind]}.to(device, torch.{dtype})
        F.cross_entropy(model(X[:32].to(device, torch.{dtype})), Y[:32].to(device)).backward()
        """,
        "--audit",
        "--budget=600",  # so that a busy machine gets through every op
    )
    assert (ran.status, ran.report["status"]) == (0, "healthy"), ran.stderr
    (note,) = ran.report["notes"]
    assert int(note.split()[1]) > 10
    assert "not checked" not in note


def test_audit_finds_a_kernel_that_is_slightly_wrong_in_a_finite_run(job):
    ran = run(job, "if name == 'gelu': outputs[0] *= 1.01", "F.gelu(h)", "--audit")
    assert_blames(ran, "backend", "gelu", step=0)


def test_healthy_run_on_a_device_is_untouched(job):
    job.write(machine(), "machine.py", prelude="")
    assert_untouched(job, DEVICE_TRAINING, steps=40)


@pytest.mark.parametrize(("kernel", "call", "steps"), [("gelu", 1, 0), ("gelu", 6, 5), ("_foreach_norm", 12, 5)])
def test_an_assertion_in_a_kernel_is_not_the_probes_failure(job, kernel, call, steps):
    fault = f"""
    if counts[{kernel!r}] >= {call}:
        raise RuntimeError("CUDA error: device-side assert triggered")
    """
    ran = on_faulty_device(job, fault).watched()
    assert (ran.status, ran.report["steps_watched"], ran.report["probe_failure"]) == (1, steps, None), ran.stderr
    assert not ran.report["complete"] and "the last step was not checked" in ran.stderr


@pytest.mark.parametrize("scope", ["torch.set_default_device(device)\n    if True:", "with device:"])
def test_a_replay_has_the_default_device_of_the_step(job, scope):
    source = f"""
    from machine import device
    class Net(nn.Linear):
        def forward(self, x):
            gains = torch.full((3,), self.gain)
            assert gains.device == x.device  # CUDA would raise, and the stand-in does not
            return (super().forward(x).exp() * gains).sqrt()  # guilty
    def loss_of(step, x, y):
        model.gain = -1.0 if step == 4 else 1.0
        return model(torch.ones(8, 8) * x.to(device)).mean()
    batch = lambda step: (X[:8], None)
    {scope}
        model = Net(8, 3)
        train(model, loss_of, optimizer=torch.optim.SGD(model.parameters(), 0.01))
    """
    assert_blames(run(job, "pass", source=source), "math", "sqrt", step=4, device="npu:0")


NO_CPU_KERNEL = """
    from machine import device
    @torch.library.custom_op("script::fused", mutates_args=(), device_types={!r})
    def fused(x: torch.Tensor) -> torch.Tensor:
        assert not x.is_cpu
        return torch.where(x > 1, math.nan, x)
    fused.register_autograd(lambda context, gradient: gradient)
    model = nn.Linear(8, 3).to(device)
    fused(model(X.to(device))).mean().backward()  # guilty
"""


@pytest.mark.parametrize("registered_for", ["npu", None])
def test_a_step_is_not_said_to_fail_on_the_cpu_if_the_guilty_op_stayed_on_the_device(job, registered_for):
    ran = run(job, "pass", source=NO_CPU_KERNEL.format(registered_for))
    assert ran.outcomes["audit"] == "finite" and "not checked: fused" in ran.stderr
    assert (ran.finding["op"], ran.outcomes["replay"], ran.outcomes["cpu"]) == ("fused", "nonfinite", "not_run")
