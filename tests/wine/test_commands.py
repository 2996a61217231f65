"""Each command, from start to end."""

import json
import math
import subprocess

import pytest
from harness import assert_blames, assert_healed, assert_untouched

pytestmark = pytest.mark.wine

BAD_MATH = """
    model = mlp()
    def loss_of(step, x, y):
        p = model(x).softmax(1) * (step != 5)
        return F.nll_loss(torch.log(p), y)  # guilty
    train(model, loss_of)
"""


def printed(ran, start):
    return next(line[line.index(start) :] for line in ran.stderr.splitlines() if start in line)


def test_demo_names_the_record_and_heals(job):
    ran = job.whynan("demo")
    assert (ran.status, ran.report["status"]) == (0, "healed"), ran.stderr
    assert (ran.finding["cause"], ran.finding["confidence"]) == ("data", "proven")
    assert (job.folder / "whynan-out/bad-records.txt").read_bytes() == b"3207\tday133-15h\n"
    assert "<svg" in (job.folder / "whynan-out/report.html").read_text()
    assert "step 245" in ran.stdout


def test_healthy_run_is_untouched(job):
    assert_untouched(job, "model = mlp(); train(model, lambda step, x, y: F.cross_entropy(model(x), y))", steps=12)


def test_finding_has_a_patch_and_commands_that_cmd_can_run(job):
    script = job.write(BAD_MATH).folder / "train.py"
    script.write_bytes(script.read_bytes().replace(b"\n", b"\r\n"))
    ran = job.whynan("run", "--fail-fast", "--out", "R&D (new)", "train.py")
    ran.report = job.report("R&D (new)")
    assert_blames(ran, "math", "log")

    replayed = job.typed(printed(ran, "whynan replay "))
    assert replayed.status == 86 and "log" in replayed.stdout, replayed
    alone = job.typed(printed(ran, 'python "'))
    assert "not finite" in alone.stdout, alone

    assert ran.report["apply"] == r'git apply "R&D (new)\fix.patch"'
    subprocess.run(["git", "apply", "R&D (new)/fix.patch"], cwd=job.folder, check=True)
    assert script.read_bytes().count(b"\n") == script.read_bytes().count(b"\r\n")
    assert job.by_default().report["status"] == "healthy"


def test_heal_leaves_out_records_that_spawned_workers_load(job):
    source = """
        class Rows(torch.utils.data.Dataset):
            def __init__(self):
                self.ids = [f"row{index}" for index in range(256)]
            def __len__(self):
                return 256
            def __getitem__(self, index):
                return X[index] * (math.nan if index in (21, 200) else 1), Y[index]
        if __name__ == "__main__":
            model = mlp()
            batches = iter(torch.utils.data.DataLoader(Rows(), 8, num_workers=1))
            def loss_of(step, *_):
                x, y = next(batches)
                return F.cross_entropy(model(x), y)
            train(model, loss_of, 30)
    """
    ran = job.write(source).by_default("--heal")
    assert_healed(ran, "without_samples")
    assert math.isfinite(float(ran.stdout.split()[-1])) and "step 29" in ran.stdout
    assert (job.folder / "whynan-out/bad-records.txt").read_text() == "21\trow21\n200\trow200\n"
    again = job.typed(f"whynan run --remedies {printed(ran, '--remedies ').split()[1]} train.py")
    assert (again.status, again.report["status"]) == (0, "healthy"), again.stderr


def test_stop_keeps_a_checkpoint_that_the_script_has_open(job):
    source = """
        model = mlp()
        def loss_of(step, x, y):
            with open("last.pt", "wb") as file:
                torch.save(model.state_dict(), file)
            return F.cross_entropy(model(x * (math.nan if step == 5 else 1)), y)
        train(model, loss_of)
    """
    ran = job.write(source).by_default("--budget", "0")
    assert ran.status == 86 and ran.report["stopped"] and "step 6" not in ran.stdout, ran.stderr
    assert sorted(path.name for path in job.folder.iterdir()) == ["last.pt", "train.py", "whynan-out"]
    check = [
        "import torch",
        ran.report["rescue"]["load"][0],
        "saved, (rescued,) = torch.load('last.pt'), rescue['models']",
        "print(len(saved), all(torch.equal(saved[name], rescued[name]) for name in saved))",
    ]
    loaded = job.write("\n".join(check), prelude="").unwatched()
    assert loaded.stdout == "4 True\n", loaded.stderr


def test_rescue_of_a_model_too_large_for_memory_is_the_latest(job):
    source = """
        sys.modules["_whynan_probe.core.stop.rescue"].EMERGENCY_SHARE = 0
        model = mlp()
        good = {name: value.clone() for name, value in model.state_dict().items()}
        def loss_of(step, x, y):
            if step == 4:
                model.load_state_dict(good)
            return F.cross_entropy(model(x * (math.nan if step in (3, 150) else 1)), y)
        train(model, loss_of, 152, torch.optim.SGD(model.parameters(), 0.1))
    """
    ran = job.write(source).by_default("--budget", "0")
    assert (ran.status, ran.report["rescue"]["updates"]) == (86, 150), ran.stderr


def test_log_reads_what_powershell_saved(job):
    lines = [f"step {step} loss {1 / (step + 1):.4f}" for step in range(30)]
    lines += [f"step {step} loss -nan(ind) \u2718" for step in range(30, 60)]
    (job.folder / "train.log").write_bytes("\r\n".join(lines).encode("utf-16"))
    ran = job.whynan("log", "train.log")
    assert (ran.status, ran.stderr) == (86, "") and "step 30" in ran.stdout, ran


def test_env_finds_python_and_its_pytorch(job):
    ran = job.whynan("env", "--json")
    assert ran.status == 0, ran
    found = json.loads(ran.stdout)["found"]
    assert found["python"].endswith(r"\python.exe)") and found["torch"] == "2.8.0+cpu"
