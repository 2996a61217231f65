"""The launchers of torch.distributed, and reports from machines that share no disk."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ENVIRONMENT, WHYNAN, assert_blames
from ranks_job import LAUNCHED, LOOPBACK, bad_sample, free_port, source_of

SCRIPTS = Path(__file__).with_name("scripts")

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def all_at_once(job, launches):
    started = [
        subprocess.Popen(
            [*WHYNAN, "run", *map(str, words)],
            cwd=job.folder,
            env={**ENVIRONMENT, **LOOPBACK, **environment},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for words, environment in launches
    ]
    return [(each.communicate(timeout=200)[1], each.returncode) for each in started]


@pytest.mark.slow
def test_two_torchrun_agents_as_two_machines(job):
    job.write(source_of(bad_sample(rank=3), LAUNCHED))
    agent = [*TORCHRUN, "--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launches = [(["--out", f"m{node}", "--", *agent, f"--node-rank={node}", "train.py"], {}) for node in (0, 1)]
    (first, first_status), (second, second_status) = all_at_once(job, launches)
    assert (first_status, second_status) == (86, 86), (first, second)
    assert "cause: data" in second and "cause: data" not in first and "on rank 3" in first

    merged = job.whynan("report", "m0", "m1", "--format", "json")
    merged.report = json.loads(merged.stdout)
    assert_blames(merged, "data", rank=3, samples=[5])
    assert [row["rank"] for row in merged.report["ranks"]] == [0, 1, 2, 3] and merged.report["steps_watched"] == 8
    assert "2 more" in job.whynan("report", "m0").stdout


def test_one_whynan_for_each_rank_with_one_folder_as_under_srun(job):
    job.write(source_of(bad_sample(rank=1), LAUNCHED))
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    endings = all_at_once(job, [(["--", *job.python, "train.py"], {**shared, "RANK": rank}) for rank in "01"])
    assert [(said.count("cause: data"), status) for said, status in endings] == [(0, 86), (1, 86)], endings
    merged = json.loads(job.whynan("report", "whynan-out", "--format", "json").stdout)
    assert (merged["finding"]["rank"], len(merged["ranks"]), merged["hearsay"]) == (1, 2, False)

    job.run("model = mlp(); train(model, lambda step, x, y: model(x).sum())", "--out", "other")
    refused = job.whynan("report", "whynan-out", "other")
    assert refused.status == 2 and "not from one job" in refused.stderr
    assert "no harmful NaN or Inf in 12 steps" in job.whynan("report", "other").stdout


@pytest.mark.slow
def test_accelerate_launch(job):
    job.write(SCRIPTS / "accelerate_launch.py")
    launch = ["accelerate", "launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    ran = job.whynan(
        "run", "--fail-fast", "--", *launch, "--main_process_ip=127.0.0.1", "train.py", environment=LOOPBACK
    )
    assert_blames(ran, "math", "log", rank=1, step=2)


@pytest.mark.slow
def test_lightning_starts_its_own_ranks(cold_job):
    source = SCRIPTS / "lightning_starts_own_ranks.py"
    assert_blames(cold_job.run(source, environment=LOOPBACK), "math", "log", rank=1, step=2)


@pytest.mark.slow
def test_burn_tests_the_all_reduce_under_torchrun(job):
    job.write(
        """
        import os, torch.distributed as dist
        def damaging(tensor, sound=dist.all_reduce):
            sound(tensor)
            if tensor.numel() > 5000:
                tensor[4999] = math.nan
        dist.all_reduce = damaging
        """,
        "link.py",
    )
    launch = [*TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    job.execute(*launch, "-m", "whynan", "burn", "--minutes", "0.005", "--import", "link", environment=LOOPBACK)
    results = [json.loads(path.read_text()) for path in job.folder.glob("whynan-out/runs/*/burn.json")]
    assert results and {result["cause"] for result in results} == {"distributed"}
    assert [(check["runs"], check["wrong"]) for check in results[0]["checks"][:2]] == [(20, 0), (20, 20)]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "no report or evidence"),
        ("{", "not valid JSON"),
        ('{"format": 2}', "newer"),
        ('{"format": 1}', "damaged"),
    ],
)
def test_report_on_unusable_evidence(job, content, complaint):
    if content:
        (job.folder / "one.evidence.json").write_text(content)
    ran = job.whynan("report", ".")
    assert ran.status == 2 and complaint in ran.stderr and "Traceback" not in ran.stderr
