"""Bad records are named, their siblings found, and the run goes on without them."""

import json
import math
import stat
from pathlib import Path

import pytest
from harness import assert_blames, assert_healed
from ranks_job import LOOPBACK

SCRIPTS = Path(__file__).with_name("scripts")
REMEDIES = ("--remedies", "whynan-out/remedies.json")


def listed(records):
    return {record["index"]: record["name"] for record in records}


def losses(ran):
    return [float(line.split()[-1]) for line in ran.stdout.splitlines()]


@pytest.mark.parametrize(
    ("loader", "indices"),
    [
        ("DataLoader(Clips(), 8, shuffle=True, num_workers=2, persistent_workers=True)", (41, 77)),
        ("DataLoader(Unlisted(), 8, num_workers=2, in_order=False, collate_fn=backwards)", (41, 77)),
        ("DataLoader(Clips(), 8, sampler=RandomSampler(range(96), True, 400))", (41, 77)),
        ("DataLoader(Subset(ConcatDataset([Clips(90), Clips()]), range(101, 0, -1)), 1)", (54, 18)),
    ],
    ids=["workers", "out of order", "with replacement", "nested"],
)
def test_the_file_is_named_through_any_loader(job, loader, indices):
    ran = job.run(SCRIPTS / "clips.py", environment={"LOADER": loader})
    assert_blames(ran, "data")
    every = dict(zip(indices, ("clips/0041.npy", "clips/0077.npy"), strict=True))
    assert listed(ran.finding["scan"]["records"]) == every and ran.finding["scan"]["complete"]
    assert ran.finding["records"] and listed(ran.finding["records"]).items() <= every.items()


def test_the_search_leaves_the_run_as_it_was_and_its_names_out_of_public_reports(job):
    ran = job.write(SCRIPTS / "clips.py").by_default(environment={"SKIPS": "1"})
    assert (ran.status, ran.stdout) == (0, job.unwatched(environment={"SKIPS": "1"}).stdout)
    out = job.folder / "whynan-out"
    assert (out / "bad-records.txt").read_text() == "41\tclips/0041.npy\n77\tclips/0077.npy\n"
    assert "1 of its 8 values is NaN" in ran.stderr and "The field item[0]" in (out / "report.html").read_text()
    assert {stat.S_IMODE((out / name).stat().st_mode) for name in ("report.json", "report.html")} == {0o600}
    public = job.whynan("report", "whynan-out", "--format", "markdown").stdout
    assert "2 are bad, of all 96 records" in public and ".npy" not in public


def test_the_remedy_keeps_them_out_and_follows_their_names(job):
    ran = job.run(SCRIPTS / "clips.py")
    assert "whynan run --remedies whynan-out/remedies.json -- " in ran.stderr and ran.finding["fixes"][0]["verified"]
    for loader in ("DataLoader(Clips(), 8, num_workers=2)", "DataLoader(Clips(8), 8, shuffle=True)"):
        again = job.watched(*REMEDIES, environment={"LOADER": loader})
        assert again.report["status"] == "healthy", again.stderr
        assert {line.split()[0] for line in again.stdout.splitlines()[:-1]} == {"8"}


def test_the_remedy_is_refused_for_a_data_set_that_has_changed(job):
    unlisted = {"LOADER": "DataLoader(Unlisted(), 8)"}
    job.run(SCRIPTS / "clips.py", environment=unlisted)
    changed = {**unlisted, "COUNT": "104", "BAD": "[]"}
    ran = job.watched(*REMEDIES, environment=changed)
    assert "NOT left out: the data set has changed from 96 records to 104" in ran.stderr
    assert "Remedies applied" not in ran.stderr and ran.stdout == job.unwatched(environment=changed).stdout


@pytest.mark.slow
def test_a_long_list_fits_in_the_remedies_file(job):
    many = {"COUNT": "8000", "BAD": json.dumps(list(range(3, 8000, 5))), "LOADER": "DataLoader(Clips(), 500)"}
    ran = job.run(SCRIPTS / "clips.py", "--scan-all", environment=many)
    assert len(ran.finding["scan"]["records"]) == 1600, ran.stderr
    assert (job.folder / REMEDIES[1]).stat().st_size > 128 << 10
    assert job.watched(*REMEDIES, environment=many).report["status"] == "healthy"


def test_one_bad_file_in_eleven_is_healed_with_no_step_lost(job):
    ran = job.run(SCRIPTS / "clips.py", "--heal", environment={"BAD": json.dumps(list(range(0, 96, 11)))})
    heal = assert_healed(ran, "without_samples")
    assert (heal["steps_skipped"], heal["steps_redone"], len(heal["remedies"][0]["records"])) == (0, 1, 9)
    assert len(losses(ran)) == 25 and all(map(math.isfinite, losses(ran)))


def test_healing_gives_up_on_a_large_share_of_records(job):
    ran = job.run(SCRIPTS / "clips.py", "--heal", environment={"BAD": json.dumps(list(range(0, 96, 2)))})
    assert "48 of 96 records are bad" in ran.report["heal"]["refusal"]
    assert not (job.folder / REMEDIES[1]).exists()


def test_a_stream_is_named_by_its_ids_and_keeps_its_place(job):
    ran = job.write(SCRIPTS / "events.py").by_default()
    assert (ran.finding["cause"], ran.finding["records"]) == ("data", [{"index": None, "name": "e43"}]), ran.stderr
    assert [record["name"] for record in ran.finding["scan"]["records"]] == ["e43", "e200"]
    assert ran.stdout == job.unwatched().stdout
    again = job.watched(*REMEDIES)
    assert again.report["status"] == "healthy" and len(again.stdout.split()) == 32 * 9 and "e43" not in again.stdout


def test_a_batch_of_dicts_that_the_collate_function_reorders(job):
    ran = job.run(SCRIPTS / "boxes.py", "--heal")
    assert assert_healed(ran, "without_samples")["steps_redone"] == 1 and all(map(math.isfinite, losses(ran)))
    found = ran.finding
    assert (listed(found["records"]), listed(found["scan"]["records"])) == ({21: "921"}, {21: "921", 50: "950"})
    assert (found["batch_size"], found["comparison"]["fields"][0]["name"]) == (8, "widths")


def test_ranks_redo_together_and_stay_in_step(job):
    ran = job.run(SCRIPTS / "two_ranks.py", "--heal", environment=LOOPBACK)
    assert assert_healed(ran, "without_samples")["steps_skipped"] == 0
    first, second = ran.stdout.splitlines()
    assert first == second and first.startswith("16 True")
    assert job.watched(*REMEDIES, environment=LOOPBACK).report["status"] == "healthy"


def test_a_data_set_on_the_device_is_read_in_the_process_and_put_back(job):
    source = """
        import standin
        from torch.utils.data import DataLoader, TensorDataset
        device = standin.install(lambda *_: None)
        X.numpy()[[43, 200], 2] = math.nan
        model, batches = mlp().to(device), iter(DataLoader(TensorDataset(X.to(device), Y.to(device)), 8))
        def loss_of(*_):
            x, y = next(batches)
            return F.cross_entropy(model(x), y)
        train(model, loss_of)
    """
    assert listed(job.run(source).finding["scan"]["records"]) == {43: None, 200: None}


def test_a_record_that_the_script_itself_spoiled_is_named(job):
    source = """
        rows = [X[at].clone() for at in range(32)]
        rows[13][2] = math.nan
        model, batches = mlp(1), iter(torch.utils.data.DataLoader(rows, 4))
        train(model, lambda *_: model(next(batches)).square().mean(), 8)
    """
    assert listed(job.run(source).finding["records"]) == {13: None}


def test_a_data_set_that_the_script_has_let_go_of_costs_only_the_names(job):
    source = """
        from torch.utils.data import DataLoader, TensorDataset
        X.numpy()[1, 2] = math.nan
        (x,) = next(iter(DataLoader(TensorDataset(X), 8)))
        mlp()(x).sum().backward()
    """
    ran = job.run(source)
    assert (ran.finding["cause"], ran.finding["samples"], ran.report["probe_failure"]) == ("data", [1], None)
    assert "no longer holds the data set" in ran.stderr


def test_with_no_loader_the_samples_are_saved(job):
    ran = job.run("X.numpy()[43, 2] = math.nan; m = mlp(); train(m, lambda _, x, y: F.cross_entropy(m(x), y))")
    saved = job.write(f"print([list(t.shape) for t in torch.load({ran.finding['sample_file']!r}).values()])")
    assert saved.unwatched().stdout == "[[1, 8], [1]]\n"
