"""Models that are split among ranks, on the real engines."""

import re
from pathlib import Path

import pytest
from harness import Job, assert_healed, slow
from ranks_job import LOOPBACK

SCRIPT = Path(__file__).parent / "scripts" / "split_model.py"


def run(job, engine, fault, *flags, **settings):
    environment = {**LOOPBACK, "ENGINE": engine, "FAULT": fault, **{k.upper(): str(v) for k, v in settings.items()}}
    if flags == ("unwatched",):
        return job.write(SCRIPT).unwatched(environment=environment)
    return job.write(SCRIPT).by_default(*flags, environment=environment)


def losses(ran):
    return {
        (rank, step): float(loss) for rank, step, loss in re.findall(r"rank (\d) step (\d+) loss (\S+)", ran.stdout)
    }


@pytest.fixture(scope="module")
def by_hand():
    """The losses with the bad record replaced in the script. DeepSpeed differs by its own clipping."""
    known = {}

    def get(job: Job, engine):
        family = engine if engine in ("tp", "pp") else "zero3" if "zero" in engine else "fsdp2"
        if family not in known:
            known[family] = losses(run(job, family, "replaced", "unwatched"))
        return known[family]

    return get


@pytest.mark.parametrize("engine", ["fsdp2", "zero3", "pp", *slow("fsdp1", "fsdp1-original", "zero1", "tp")])
def test_a_bad_record_is_named_and_the_healed_run_is_the_one_without_it(job, by_hand, engine):
    ran = run(job, engine, "data", "--heal")
    assert_healed(ran, "without_samples")
    found, is_one_batch = ran.finding, engine in ("tp", "pp")
    assert (found["rule"], found["step"], found["rank"]) == ("data.bad-batch", 3, 0 if is_one_batch else 1), ran.stderr
    assert [record["index"] for record in found["records"]] == [53 if is_one_batch else 181]
    healed, wanted = losses(ran), by_hand(job, engine)
    assert len(healed) == 16 and healed == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(
    ("engine", "fault", "cause", "rank", "settings"),
    [
        ("tp", "math", "math", 1, {}),
        ("pp", "gradient", "math", 0, {}),
        ("zero2", "math", "math", 1, {"accumulate": 2}),
        ("zero3", "precision", "precision", 1, {}),
        ("fsdp2", "math", "math", 1, {"accumulate": 2}),
        ("fsdp2+tp", "gradient", "math", 3, {"size": 4}),
        ("fsdp2+pp", "math", "math", 2, {"size": 4}),
    ],
)
def test_the_fault_is_traced_to_its_rank_layer_and_line(job, engine, fault, cause, rank, settings):
    ran = run(job, engine, fault, "--fail-fast", **settings)
    found = ran.finding
    assert (ran.status, found["cause"], found["rank"], found["updates"]) == (86, cause, rank, 3), ran.stderr
    assert found["source"].endswith(f"# {fault}") and found["module"].endswith("2"), ran.stderr
    assert found["stage"] == (0 if "pp" in engine else None)
    assert "is fine with it" in found["fixes"][0]["detail"] and not found["fixes"][0]["verified"]


def test_a_nan_in_a_shard_is_a_bad_weight(job):
    found = run(job, "fsdp1", "state", "--fail-fast").finding
    assert (found["cause"], found["tensor"], found["weights_hit"]) == ("state", "2.down.weight", True)


@pytest.mark.parametrize("engine", ["fsdp1", "zero3", "pp"])
@pytest.mark.slow
def test_a_diagnosis_leaves_the_engine_as_it_was(job, engine):
    """The script goes on after the finding, as it would have unwatched."""
    watched = run(job, engine, "math", "--no-stop")
    assert watched.finding["cause"] == "math"
    assert sorted(re.findall("rank .*", watched.stdout)) == sorted(
        re.findall("rank .*", run(job, engine, "math", "unwatched").stdout)
    )
    assert len(losses(watched)) == 16


@pytest.mark.parametrize("trouble", ["dies 0", "dies 30", "stalls 30"])
@pytest.mark.slow
def test_a_rank_that_dies_or_stalls_amid_the_replays_hangs_nobody(job, trouble):
    ran = run(job, "fsdp2", "math", "--no-stop", trouble=trouble, timeout=30)
    assert (ran.report["status"], ran.finding["rank"], ran.finding["step"]) == ("nonfinite", 1, 3), ran.stderr
    assert ran.finding["cause"] in ("math", "unknown")
    assert len(losses(ran)) == (16 if "stalls" in trouble else 6)
