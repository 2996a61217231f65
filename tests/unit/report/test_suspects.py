"""The file of hosts and cards for a scheduler to exclude."""

import pytest

from whynan.report.run_folder import RunFolder
from whynan.report.to_apply import with_files


def published(out, rule, host=None, hosts="", job="a"):
    finding = {"rule": rule, "cause": rule.split(".")[0], "host": host, "device": "cuda:1", "device_uuid": "u1"}
    ranks = [{"host": each, "devices": [{"uuid": f"u{at}", "device": "cuda:0"}]} for at, each in enumerate(hosts)]
    report = {"finding": {**finding, "fixes": []}, "heal": None, "remedies": [], "ranks": ranks}
    folder = RunFolder.create(out)
    (folder.path / f"job-{job}.seen").touch()
    folder.publish(with_files({**report, "format": 1, "world_size": len(ranks) or 8}, folder))
    return (out / "suspects.tsv").read_text() if (out / "suspects.tsv").exists() else None


@pytest.mark.parametrize(
    ("rule", "host", "hosts", "listed"),
    [
        ("hardware.flaky-op", "b", "ab", "b\tu1\tcuda:1\n"),
        ("distributed.damaged-collective", None, "ab", "a\tu0\tcuda:0\nb\tu1\tcuda:0\n"),
        ("distributed.damaged-collective", None, "abc", None),
        ("distributed.overflow-in-reduction", None, "ab", None),
        ("data.bad-batch", "b", "ab", None),
    ],
)
def test_only_blamed_machines_are_listed(tmp_path, rule, host, hosts, listed):
    assert published(tmp_path, rule, host, hosts) == listed


def test_list_outlasts_the_jobs_other_launchers_and_not_the_next_job(tmp_path):
    listed = published(tmp_path, "hardware.flaky-op", "b")
    assert published(tmp_path, "unknown.no-evidence") == listed
    assert published(tmp_path, "unknown.no-evidence", job="b") is None
