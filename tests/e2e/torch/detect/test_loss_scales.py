"""An overflow is known by what it does, whoever's scaler it is."""

import textwrap
from pathlib import Path

import pytest
import ranks_job
from harness import assert_blames, assert_untouched

SCRIPTS = Path(__file__).with_name("scripts")

COUNTING = """
    class Net(nn.Sequential):
        def forward(self, x):
            os.write(1, b".")
            with torch.autocast("cpu", torch.float16):
                return super().forward(x)
    import os
    model = Net(*mlp())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
"""
HEALTHY = {
    "by hand": """
    scale = 2.0**32
    for step in range(30):
        for part in range(4):
            x, y = batch(4 * step + part)
            loss = F.cross_entropy(model(x), y) / 4
            (loss * scale).backward()
        if all(weight.grad.isfinite().all() for weight in model.parameters()):
            optimizer.step()
        else:
            scale /= 2
        optimizer.zero_grad()
    """,
    "sharded": """
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    scaler = ShardedGradScaler("cpu", 2.0**18)
    for step in range(12):
        x, y = batch(step)
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    """,
    "gradient penalty": """
    scaler = torch.amp.GradScaler("cpu", 2.0**20)
    for step in range(20):
        x, y = batch(step)
        loss = F.cross_entropy(model(x).float(), y)
        slopes = torch.autograd.grad(scaler.scale(loss), list(model.parameters()), create_graph=True)
        loss = loss + sum((slope / scaler.get_scale()).square().sum() for slope in slopes).sqrt()
        print(loss.item())
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_run_gets_no_replay_and_its_history_shows_the_loss(job, name):
    report = assert_untouched(job, COUNTING + HEALTHY[name]).report
    assert report["skipped_steps"] > 0 and report["updates"] > 0
    assert all(0.1 < loss < 5 for loss in report["history"]["loss"] if loss is not None)


def test_warm_up_from_unwritten_memory_is_no_step(job):
    source = SCRIPTS / "warm_up_from_unwritten_memory.py"
    assert_untouched(job, source, steps=4)


def test_update_that_takes_an_overflow_is_a_finding(job):
    ran = job.run(
        COUNTING + "    train(model, lambda step, x, y: model(x).float().square().mean() * 2.0**30, 3, optimizer)"
    )
    assert (ran.status, ran.finding["step"], ran.finding["weights_hit"]) == (86, 0, False)


def test_gradient_that_no_scale_cures_is_traced_from_its_first_step(job):
    loop = """
    scaler = torch.amp.GradScaler("cpu", 256.0)
    for step in range(40):
        out = model(X).float()
        loss = (out * (step < 5)).square().sum(1).sqrt().mean()  # guilty
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    """
    assert_blames(job.run(COUNTING + loop), "math", "sqrt", step=5)


DEEPSPEED = """
    import deepspeed
    from deepspeed.accelerator import get_accelerator
    deepspeed.ops.__compatible_ops__.clear()  # else it compiles its shared-memory op
    type(get_accelerator()).is_fp16_supported = lambda self: True
    type(get_accelerator()).supported_dtypes = lambda self: [torch.float, torch.bfloat16, torch.half]
    model = mlp()
    config = {{"train_micro_batch_size_per_gpu": 8, "zero_optimization": {{"stage": 2}}, "fp16": {{"enabled": True}}}}
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for step in range(30):
        x, y = batch(step)
        out = engine(x.half())
        loss = {loss}
        engine.backward(loss)
        engine.step()
        print("step", step, loss.item())
"""


def under_deepspeed(job, loss):
    environment = {"DS_ACCELERATOR": "cpu", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", **ranks_job.LOOPBACK}
    environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(ranks_job.free_port()), TORCHDYNAMO_DISABLE="1")
    return job.write(textwrap.dedent(DEEPSPEED.format(loss=loss))).by_default(environment=environment)


def test_deepspeed_in_float16_is_healthy(job):
    ran = under_deepspeed(job, "F.cross_entropy(out, y)")
    assert (ran.status, ran.report["status"]) == (0, "healthy"), ran.stderr
    printed = [float(line.split()[2]) for line in ran.stdout.splitlines() if line.startswith("step ")]
    assert ran.report["history"]["loss"] == printed and ran.report["skipped_steps"] > 0


def test_deepspeed_that_never_updates_is_not_healthy(job):
    ran = under_deepspeed(job, "F.cross_entropy(out, y) + (out * 0).abs().sqrt().mean()")
    assert (ran.report["status"], ran.report["updates"]) == ("nonfinite", 0), ran.stderr
    assert (ran.finding["cause"], ran.finding["op"]) == ("math", "sqrt")
