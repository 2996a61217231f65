"""The rescue of sharded models, DeepSpeed's launcher, and Megatron's way of running a backward pass."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from harness import ENVIRONMENT, assert_blames
from ranks_job import LOOPBACK

from whynan.report.load import open_report

SCRIPTS = Path(__file__).with_name("scripts")
ON_CPU = {**LOOPBACK, "DS_ACCELERATOR": "cpu"}


@pytest.fixture
def python(warm_python):
    modules = "torch._dynamo", "torch.distributed.checkpoint.state_dict", "torch.distributed.pipelining"
    return warm_python(sys.executable, modules) if warm_python else [sys.executable]


def die(job, python, engine, **environment):
    job.write(SCRIPTS / "sharded_runs_die.py")
    ran = job.whynan("run", "--", *python, "train.py", *engine.split(), environment={**ON_CPU, **environment})
    assert (ran.status, ran.report["stopped"], ran.report["probe_failure"]) == (86, True, None), ran.stderr
    assert ran.report["rescue"], ran.stderr
    return ran


def load(job, python, engine):
    for earlier in job.folder.glob("loaded-*.pt"):
        earlier.unlink()
    ran = job.execute(*python, "train.py", *engine.split(), "load", environment=ON_CPU)
    assert ran.status == 0, ran.stderr
    return left(job, "loaded")


def left(job, name):
    """The weights and the moments that the ranks left, between them."""
    files = [torch.load(path) for path in job.folder.glob(f"{name}-*.pt")]
    assert files
    return [{key: value.tolist() for each in files for key, value in each[at].items()} for at in (0, 1)]


@pytest.mark.parametrize(
    ("engine", "loaders", "environment"),
    [
        ("tp 4", ["fsdp2 3"], {}),  # with FSDP2
        ("fsdp1 2", ["plain 1"], {}),
        ("fsdp1-views 3", ["fsdp1 2"], {"NO_MEMORY": "1"}),
        ("pipeline 2", ["pipeline 2", "plain 1"], {}),
    ],
    ids=["fsdp2 and tp", "fsdp1", "fsdp1 with views and no memory", "pipeline"],
)
def test_shards_are_put_back_and_load_on_other_ranks(job, python, engine, loaders, environment):
    rescue = die(job, python, engine, **environment).report["rescue"]
    good = left(job, "good")
    assert (rescue["updates"], len(good[0]), len(good[1])) == (3, 11, 7)
    assert left(job, "put-back") == good
    for loader in loaders:
        assert load(job, python, loader) == good
    folder = job.folder / "whynan-out" / rescue["path"]
    assert {path.stat().st_mode & 0o77 for path in (folder, *folder.iterdir())} == {0}


def test_ranks_that_die_at_different_updates_agree_on_one_and_a_part_is_never_offered(job, python):
    rescue = die(job, python, "fsdp2 2", HITS_ONE_RANK="1").report["rescue"]
    assert load(job, python, "plain 1") == left(job, "good")

    out = job.folder / "whynan-out"
    (out / rescue["path"] / ".metadata").unlink()
    next(out.glob("runs/*/report.json")).unlink()
    merged = open_report([out])
    assert merged["rescue"] is None and "lacks some rank's part" in merged["notes"][-1]


@pytest.mark.slow
def test_zero_3_is_put_back_and_loads_on_other_ranks(job, python):
    die(job, python, "zero3 2")
    good = left(job, "good")
    assert left(job, "put-back") == good
    assert load(job, python, "zero3 3")[0] == good[0]


@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed's launcher")
@pytest.mark.slow
def test_settings_reach_the_nodes_of_deepspeeds_launcher(job):
    job.write(
        "print(os.environ['OWN_SETTING'], (torch.ones(1, requires_grad=True) * 0).sqrt().backward())",
        prelude="import os, torch\n",
    )
    (job.folder / "hosts").write_text("localhost slots=1\n")
    (job.folder / ".deepspeed_env").write_text("OWN_SETTING=kept\n")
    pdsh = job.folder / "pdsh"
    pdsh.write_text(f"#!{sys.executable}\n{(SCRIPTS / 'pdsh.py').read_text()}")
    pdsh.chmod(0o755)
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--hostfile=hosts", "--force_multi"]
    launcher += ["--no_ssh_check", "--master_addr=127.0.0.1", "train.py"]
    environment = {**ON_CPU, "PATH": f"{job.folder}:{ENVIRONMENT['PATH']}"}
    assert shutil.which("pdsh", path=environment["PATH"]) == str(pdsh)
    ran = job.whynan("run", "--no-stop", "--out", "an, 'odd' $name", "--", *launcher, environment=environment)
    assert (ran.status, job.report("an, 'odd' $name")["status"]) == (86, "nonfinite"), ran.stderr
    assert "kept None" in ran.stdout


def test_megatrons_backward_pass_is_seen_once_and_the_stage_that_sent_nan_is_blamed(job):
    ran = job.write(SCRIPTS / "megatron_style.py").by_default(environment=LOOPBACK)
    assert_blames(ran, "math", "sqrt", rank=1, module="root", step=3)
    assert [row["steps"] for row in ran.report["ranks"]] == [6, 6]
