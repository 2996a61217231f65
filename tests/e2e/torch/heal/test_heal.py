import json
import math
from pathlib import Path

import pytest
from harness import DEVICE_TRAINING, assert_healed, last_numbers, on_faulty_device
from ranks_job import LOOPBACK, bad_sample, forked

SCRIPTS = Path(__file__).with_name("scripts")

WEIGHTS = "    print([value for tensor in model.state_dict().values() for value in tensor.flatten().tolist()])\n"
ON_CPU = {"CUDA_VISIBLE_DEVICES": "-1"}
OVERFLOWS = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Linear(8, 16), nn.Linear(16, 3)
        def forward(self, x):
            h = self.embed(x * 300)
            h = h * h.abs() / (h * h).mean()
            return self.head(h)
    model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=8.0)
    optimizer = torch.optim.Adam(model.parameters(), 3e-2)
    for step in range(30):
        x, y = batch(step, 32)
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        print(loss.item())
    print([scaler.get_scale()])
"""
SOMETIMES_BAD = """
    model = nn.Sequential(nn.BatchNorm1d(8), mlp())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    for step in range(24):
        x, y = batch(step)
        if step in {bad}:
            x = torch.from_numpy(x.numpy() * [[1]] * [[math.nan if row == step % 8 else 1] for row in range(8)]).float()
        if step not in {bad} or len(sys.argv) < 2:
            (F.cross_entropy(model(x), y) / {every}).backward()
        if (step + 1) % {every} == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
"""
WHOLLY_BAD = SOMETIMES_BAD.replace("row == step % 8", "True")


def test_a_healthy_run_is_unchanged(job):
    job.write(SOMETIMES_BAD.format(bad=(), every=3) + WEIGHTS)
    ran = job.watched("--heal")
    assert (ran.status, ran.report["status"], ran.report["heal"]["actions"]) == (0, "healthy", [])
    assert ran.stdout == job.unwatched().stdout


def test_a_step_is_redone_without_its_bad_sample(job):
    ran = job.write(SOMETIMES_BAD.format(bad=(4, 13), every=3) + WEIGHTS).watched("--heal")
    heal = assert_healed(ran, "without_samples")
    assert heal["actions"][0]["samples"] == [{"step": 4, "samples": [4]}, {"step": 13, "samples": [5]}]
    assert (heal["steps_redone"], heal["steps_skipped"]) == (2, 0) and all(map(math.isfinite, last_numbers(ran)))


@pytest.mark.parametrize("every", [1, 3])
def test_a_batch_with_no_sound_sample_is_skipped_and_leaves_no_trace(job, every):
    ran = job.write(WHOLLY_BAD.format(bad=(4, 13), every=every) + WEIGHTS).watched("--heal")
    assert assert_healed(ran, "skip")["actions"][0]["steps"] == [4, 13]
    assert last_numbers(ran) == last_numbers(job.unwatched("without the bad batches"))
    assert ran.stderr.count("Experimenting") <= 1


def test_skipping_has_a_budget(job):
    ran = job.run(WHOLLY_BAD.format(bad=range(2, 24), every=1), "--heal")
    assert (ran.status, ran.report["status"], ran.report["heal"]["steps_skipped"]) == (86, "nonfinite", 4)
    assert "so the fault is not rare" in ran.stderr


def test_divergence_of_weights_that_are_updated_by_hand_is_not_repaired(job):
    source = SCRIPTS / "divergence_not_repaired.py"
    ran = job.run(source, "--heal")
    assert (ran.status, ran.finding["cause"], ran.report["heal"]["actions"]) == (86, "divergence", [])
    assert "not healed" in ran.stderr


def test_a_wrong_kernel_is_moved_and_the_remedy_serves_the_next_run(job):
    fault = "if name == 'native_layer_norm': outputs[0].mul_(math.inf)"
    ran = on_faulty_device(job, fault, source=DEVICE_TRAINING + WEIGHTS).watched("--heal")
    heal, on_cpu = assert_healed(ran, "cpu"), job.unwatched(environment=ON_CPU)
    assert (heal["steps_redone"], heal["check"]["loss_fell"]) == (1, True)
    assert ran.stdout.splitlines()[0] == on_cpu.stdout.splitlines()[0]
    assert last_numbers(ran) == pytest.approx(last_numbers(on_cpu), abs=1e-5)
    again = job.watched("--remedies", heal["remedies_file"])
    assert (again.status, again.report["status"]) == (0, "healthy")
    assert last_numbers(again) == pytest.approx(last_numbers(on_cpu), abs=1e-5)
    assert "on the CPU" in again.own_lines[-1]


def test_a_flaky_op_is_retried_and_then_moved(job):
    fault = "if name == 'gelu' and calls > 5 and calls**3 % 101 < 15: outputs[0].view(-1)[3] = math.nan"
    ran = on_faulty_device(job, fault, source=DEVICE_TRAINING + WEIGHTS).watched("--heal")
    assert_healed(ran, "retry", "cpu")
    assert last_numbers(ran) == pytest.approx(last_numbers(job.unwatched(environment=ON_CPU)), abs=1e-5)


@pytest.mark.slow
def test_a_card_that_fails_everywhere_is_given_up(job):
    fault = "if outputs and name in ('gelu', 'addmm', 'native_layer_norm', 'mm', '_log_softmax') and calls % 13 == 0:"
    source = DEVICE_TRAINING.replace("loss_of, 40", "loss_of, 400")
    ran = on_faulty_device(job, fault + " outputs[0].view(-1)[0] = math.nan", source=source).watched("--heal")
    assert (ran.status, ran.report["stopped"]) == (86, True)
    assert ran.report["heal"]["steps_redone"] <= 10 and ran.report["heal"]["refusal"]


def test_only_the_guilty_line_is_widened(job):
    ran = job.run(OVERFLOWS, "--heal")
    heal = assert_healed(ran, "widen")
    assert all(math.isfinite(float(line)) for line in ran.stdout.splitlines()[:-1])
    assert (heal["steps_redone"], last_numbers(ran), heal["check"]["loss_fell"]) == (1, [8.0], True)
    assert heal["remedies"][0]["source"].startswith("h = h * h.abs()")
    job.write("    # The remedy must find its line again.\n" + OVERFLOWS)
    assert job.watched("--remedies", heal["remedies_file"]).report["status"] == "healthy"


def test_a_loss_that_did_not_fall_is_called_so(job):
    source = SOMETIMES_BAD.format(bad=(4,), every=1).replace("1e-2)", "1e-1, maximize=True)")
    ran = job.run(source, "--heal")
    assert not assert_healed(ran, "without_samples")["check"]["loss_fell"]
    assert "the loss did not fall" in ran.stderr


def test_a_loss_that_is_read_before_its_backward_pass(job):
    source = SCRIPTS / "loss_read_before_backward_pass.py"
    assert assert_healed(job.run(source, "--heal"), "skip")["steps_skipped"] == 1


def test_ranks_redo_a_bad_batch_together(job):
    ending = "os.write(1, f'weights {sum(p.sum().item() for p in model.parameters())}\\n'.encode())\n"
    work = bad_sample(rank=1).replace("(rank, step) == (1, 3)", "(rank, step) in [(1, 3), (2, 6)]") + "    " + ending
    ran = job.run(forked(work, size=3), "--heal", environment=LOOPBACK)
    assert assert_healed(ran, "without_samples")["steps_redone"] == 2
    (weights,) = {line for line in ran.stdout.splitlines() if line.startswith("weights")}
    assert math.isfinite(float(weights.split()[1]))


def test_ranks_redo_together(job):
    work = """
        model = DDP(mlp())
        def loss_of(step, x, y):
            scale = 900.0 if rank == 1 and step >= 3 else 1.0
            loss = F.cross_entropy(model(x), y).half() * scale * scale / scale / scale
            return loss.float()
        loop(rank, model, loss_of)
        os.write(1, f"weights {sum(p.sum().item() for p in model.parameters())}\\n".encode())
    """
    ran = job.run(forked(work, size=2), "--heal", environment=LOOPBACK)
    assert_healed(ran, "widen")
    assert len({line for line in ran.stdout.splitlines() if line.startswith("weights")}) == 1
    assert "nan" not in ran.stdout and "inf" not in ran.stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not a valid remedies file"),
        ('{"format": 2, "remedies": []}', "newer whynan"),
        (json.dumps({"format": 1, "remedies": [{"action": "exec", "framework": "torch"}]}), "action must be"),
        (json.dumps({"format": 1, "remedies": [{"action": "widen", "framework": "torch"}]}), "lacks 'dtype'"),
    ],
)
def test_a_bad_remedies_file_gets_one_line(cold_job, content, message):
    (cold_job.folder / "remedies.json").write_text(content, encoding="utf-16")
    ran = cold_job.write("print('ran')", prelude="").whynan("run", "--remedies", "remedies.json", "train.py")
    assert (ran.status, ran.stdout, len(ran.stderr.splitlines())) == (2, "", 1)
    assert message in ran.stderr
