"""A whole run on the accelerator against the CPU, and two saved runs."""

import json
from pathlib import Path

import pytest
from harness import DEVICE_TRAINING, machine, on_faulty_device

SCRIPTS = Path(__file__).with_name("scripts")


def compare(job, *words):
    ran = job.whynan("compare", "--json", *words)
    assert ran.stdout, ran.stderr
    return ran.status, json.loads(ran.stdout)


@pytest.mark.slow
def test_lists_the_bad_steps_of_the_device_and_the_cpu_run_falling(job):
    on_faulty_device(job, "if name == 'nll_loss_forward' and calls % 9 == 5: outputs[0].fill_(math.nan)")
    status, result = compare(job, "--steps", "30", "train.py")
    device, cpu = result["runs"]
    assert (status, result["parted_at"], device["bad_steps"], device["steps"]) == (86, 4, [4, 13, 22], 30)
    assert (cpu["finite"], cpu["fell"], cpu["steps"]) == (True, True, 30)

    saved = job.whynan("compare", "whynan-out/device", "whynan-out/cpu")
    assert all(part in saved.stdout for part in ("separate at step 4", "3: 4, 13, 22", "Stand-in"))


@pytest.mark.slow
def test_finite_losses_that_part(job):
    on_faulty_device(job, "if name == 'gelu' and calls > 10: outputs[0] *= 0.5")
    status, result = compare(job, "train.py")
    assert (status, result["parted_at"], result["runs"][0]["finite"]) == (86, 10, True)


def test_unseeded_script_that_names_its_device_agrees_on_a_sound_one(job):
    job.write(machine(rounding=True), "machine.py", prelude="")
    job.write(DEVICE_TRAINING.replace("to(device)", "to('npu:0')"))
    script = job.folder / "train.py"
    script.write_text(script.read_text().replace("torch.manual_seed(0)", ""))
    status, result = compare(job, "train.py")
    assert (status, result["parted_at"], result["same_random_numbers"]) == (0, None, True)


@pytest.mark.slow
def test_hard_coded_cuda_runs_on_the_cpu(job):
    job.write(machine(), "machine.py", prelude="")
    job.write(SCRIPTS / "hard_coded_cuda_runs.py")
    status, result = compare(job, "train.py")
    assert (status, result["steps_compared"]) == (0, 12)


def test_script_without_an_accelerator(job):
    ran = job.write("    nn.Linear(8, 1)(X).sum().backward()").whynan("compare", "train.py")
    assert ran.status == 2
    assert "no accelerator" in ran.own_lines[-1]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(None, "Cannot read"), ("{", "not valid JSON"), ("[]", "not a whynan report"),
     ('{"format": 9, "status": 0}', "newer"),
     ('{"format": 1, "status": 0}', "damaged")],
)  # fmt: skip
def test_unusable_saved_run(job, content, complaint):
    (job.folder / "a").mkdir()
    if content is not None:
        (job.folder / "a" / "report.json").write_text(content)
    ran = job.whynan("compare", "a", "a")
    assert (ran.status, len(ran.stderr.splitlines())) == (2, 1)
    assert complaint in ran.stderr
