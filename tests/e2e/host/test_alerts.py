"""Telling someone of a finding, and looking at a run while it goes."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from harness import ENVIRONMENT, environment_folder

SCRIPTS = Path(__file__).with_name("scripts")
ACCUMULATING = """
    import os, time
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for epoch in range(3):
        for step in range(8):
            x, y = batch(step)
            loss = F.cross_entropy(model(x), y) / 4 + (model(x) * ((epoch, step) != (1, 5))).square().sum().sqrt() / 99
            loss.backward()
            total = loss.item() + (total if step % 4 else 0)
            if step % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()
                print(f"update {epoch * 2 + step // 4} loss {total:.4g}")
    for _ in range(600 * bool(os.environ.get("AWAIT"))):  # it is still running when the alert comes
        if not os.path.exists("told"):
            time.sleep(0.1)
    print("told", os.path.exists("told"))
"""
TELL = 'echo "$WHYNAN_EVENT|$WHYNAN_SUMMARY|$(grep -c -m 1 math.singularity "$WHYNAN_REPORT")" >> told'


def test_the_command_runs_while_the_training_goes_on_and_the_report_has_the_scripts_numbers(job):
    ran = job.write(ACCUMULATING).by_default("--on-finding", TELL, environment={"AWAIT": "1"})
    ((kind, summary, causes),) = (line.split("|") for line in (job.folder / "told").read_text().splitlines())
    assert ran.stdout.endswith("told True\n") and (kind, causes) == ("finding", "1")
    assert summary.startswith("cause: math (proven), at update 3, pass 2 of 4 (epoch 1). sqrt")
    printed = ran.stdout.splitlines()[2].split()[-1]
    assert f"update 2 had {printed} over its 4 passes" in ran.stderr


def test_a_stop_is_told_and_a_failing_command_costs_nothing(job):
    ran = job.write(ACCUMULATING).watched("--on-finding", TELL + "; exit 3")
    assert sorted(line.split("|")[0] for line in (job.folder / "told").read_text().splitlines()) == ["finding", "stop"]
    assert ran.status == 86 and ran.stderr.count("--on-finding exited with 3") == 1


def test_a_running_job_shows_its_loss_so_far(cold_job):
    source = """
        import sys, time
        model = mlp()
        train(model, lambda step, x, y: time.sleep(0.1) or F.cross_entropy(model(x), y), 2000)
    """
    running = cold_job.write(source).start("run", "train.py", stdout=subprocess.DEVNULL)
    try:
        until = time.monotonic() + 100
        while "Loss" not in (shown := cold_job.whynan("report", "whynan-out")).stdout and time.monotonic() < until:
            time.sleep(1)
    finally:
        running.terminate()
        running.wait()
    assert shown.status == 0 and "*" in shown.stdout and "in the first" in shown.stdout


def test_findings_reach_the_scripts_own_trackers(job):
    paths = os.pathsep.join([ENVIRONMENT["PYTHONPATH"], str(environment_folder("trackers"))])
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    environment = {**offline, "PYTHONPATH": paths, "MLFLOW_ALLOW_FILE_STORE": "true", "HOME": str(job.folder)}
    ran = job.write(SCRIPTS / "logs_to_trackers.py").whynan(
        "run", "--heal", "--log-findings", "--", sys.executable, "train.py", environment=environment
    )
    assert (ran.report["status"], ran.report["notes"]) == ("healed", []), ran.stderr
    seen = json.loads(ran.stdout.splitlines()[-1])
    assert (seen["tensorboard"], seen["mlflow"], seen["wandb"], seen["wandb_step"]) == ([3], [3], 3, 8)
    assert all("NaN came in with the batch" in text for text in seen["texts"])
