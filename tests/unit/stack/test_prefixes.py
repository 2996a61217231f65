"""Text from launchers and CI systems, for one machine and for several."""

from itertools import chain

import pytest

from whynan.stack import audit

from .test_audit import PASTES, flagged

PREFIXES = [
    " 3: ",
    "gpu-07.example.org: ",
    "trillian: ",
    "10.0.0.7: ",
    "[rank0]:",
    "[1,0]<stdout>:",
    "[pod/train-0/main] ",
    "trainer-1  | ",
    "(Worker pid=12, ip=10.0.0.7) ",
    "2025-01-02T03:04:05.1234567Z ",
    "test (3.12)\tShow the GPU\t2025-01-02T03:04:05.1234567Z ",
    "2025-01-02T03:04:05.123456Z 01O ",
    "[2025-01-02T03:04:05.123Z] ",
    "03:04:05  ",
    "2025-01-02 03:04:05,123 - train - INFO - ",
    "Jan  2 03:04:05 node1 job[77]: ",
    "#12 0.345 ",
    "> 2025-01-02T03:04:05Z 0: [rank0]: ",
]


def labelled(prefix, text):
    return [prefix + line for line in text.splitlines()]


def interleaved(**texts):
    rows = zip(*(labelled(f"{host}: ", text) for host, text in texts.items()), strict=True)
    return "\n".join(chain.from_iterable(rows))


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_prefix_changes_nothing(prefix):
    for text, _ in PASTES:
        assert audit.report_on_text("\n".join(labelled(prefix, text))) == audit.report_on_text(text)


def test_each_machine_is_judged_with_its_own_versions():
    query = "name, driver_version\n{}\ntorch=={}"
    old, new = query.format("Tesla T4, 470.57.02", "1.12.1+cu102"), query.format("NVIDIA L4, 550.54.15", "2.3.0+cu121")
    report = audit.report_on_text(interleaved(node1=old, node2=new))
    assert flagged(report["problems"]) == set()
    assert report["found"]["driver"] == "470.57.02, 550.54.15"


def test_the_machine_at_fault_is_named():
    listing = "GPU 00000000:07:00.0\n  Remapped Rows\n    Pending : {}\n  ECC Mode\n    Pending : Enabled"
    (problem,) = audit.audit_text(interleaved(ash=listing.format("No"), elm=listing.format("Yes")))
    assert problem["rule"] == "remap-pending" and problem["summary"].endswith("Seen on elm.")


def test_lines_without_a_label_hold_for_every_machine():
    query = "name, driver_version\nNVIDIA L4, {}"
    text = interleaved(n1=query.format("550.54.15"), n2=query.format("470.57.02")) + "\ntorch==2.3.0+cu121"
    (problem,) = (problem for problem in audit.audit_text(text) if problem["severity"] == "error")
    assert problem["rule"] == "driver-under-floor" and problem["summary"].endswith("Seen on n2.")


def test_a_key_that_repeats_is_no_host():
    text = "NVRM: API mismatch: the client has the version 550.90\nNVRM: this kernel module has the version 550.54"
    assert flagged(audit.audit_text(text)) == {"driver-library-mismatch"}
