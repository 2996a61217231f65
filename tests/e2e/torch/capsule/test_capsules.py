"""A finding travels: to another folder, device or card, and from a stranger."""

import hashlib
import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from harness import Job, machine, on_faulty_device
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from whynan.probe.core.capsule import archive

SCRIPTS = Path(__file__).with_name("scripts")

FAULT = "if name == 'gelu': outputs[0][-1, :2] = math.inf"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    ran = on_faulty_device(Job(tmp_path_factory.mktemp("origin")), FAULT).watched()
    return Path(ran.finding["capsule"]["path"]).parent


@pytest.fixture
def elsewhere(job, saved):
    shutil.copytree(saved, job.folder, dirs_exist_ok=True)
    return job


def replay(job, *flags, device=None):
    if device is not None:
        job.write(device, "machine.py", prelude="")
        flags = (*flags, "--import", "machine", "--device", "npu")
    ran = job.whynan("replay", "capsule.zip", "--json", *flags)
    return ran.status, json.loads(ran.stdout or ran.stderr)


def test_fails_on_the_same_device_and_is_sound_on_the_cpu(elsewhere):
    status, result = replay(elsewhere, device=machine(FAULT))
    assert (status, result["cause"], result["here"]["op"]["cpu_sound"]) == (86, "backend", True)
    assert [step["sound"] for step in result["here"]["step"].values()] == [False, True]

    ran = elsewhere.whynan("replay", ".", "--device", "cpu", "--python", sys.executable)
    assert ran.status == 0
    assert "fine on this CPU" in ran.stdout


def test_sound_on_another_card_of_the_same_stack_points_to_the_card(elsewhere):
    status, result = replay(elsewhere, device=machine(card="card-1"))
    assert (status, result["cause"], result["confidence"]) == (0, "hardware", "likely")


def test_broken_on_another_card_too_points_to_the_software(elsewhere):
    status, result = replay(elsewhere, device=machine(FAULT, card="card-1"))
    assert (status, result["cause"], result["confidence"]) == (86, "backend", "proven")


def test_standalone_script_needs_no_whynan(elsewhere):
    elsewhere.write(machine(FAULT), "machine.py", prelude="")
    assert "import whynan" not in (elsewhere.folder / "reproduce.py").read_text()
    ran = elsewhere.execute(sys.executable, "-c", "import machine, runpy; runpy.run_path('reproduce.py')")
    assert "npu:0: 2 of 192 not finite" in ran.stdout, ran.stderr
    assert "cpu: 0 of 192 not finite" in ran.stdout


@pytest.mark.slow
def test_whole_step_with_dropout_and_views_fails_anywhere_if_the_script_is_at_fault(job):
    ran = job.run(SCRIPTS / "whole_step_with_dropout.py")
    result = json.loads(job.whynan("replay", "--json", ran.finding["capsule"]["path"]).stdout)
    assert (result["reproduced"], result["cause"], result["here"]["step"]["device"]["sound"]) == (True, "math", False)


def rewrite(path, edit, sign=True):
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(files["manifest.json"])
    edit(manifest, files)
    files["manifest.json"] = json.dumps(manifest).encode()
    if sign:
        files["manifest.sha256"] = hashlib.sha256(files["manifest.json"]).hexdigest()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def first_op(manifest):
    return manifest["op"]["ops"][0]


HOSTILE = {
    "newer whynan": lambda m, f: m.update(format=2),
    "changed after": lambda m, f: f.update({"arrays/op-0.bin": bytes(len(f["arrays/op-0.bin"]))}),
    "outside its arrays": lambda m, f: m["op"]["memories"][0].update(array="../../secret.bin"),
    "reaches outside": lambda m, f: first_op(m)["args"][0].update(offset=10**6),
    "larger than": lambda m, f: m["op"]["memories"][0].update(size=1 << 40),
    "has a arrays/op-0.bin larger": lambda m, f: f.update({"arrays/op-0.bin": bytes(50 << 20)}),
    "not an op": lambda m, f: first_op(m).update(name="os.system"),
    "not among the ops": lambda m, f: first_op(m).update(name="aten.from_file.default", args=["made.txt", True, 4]),
    "would make a tensor": lambda m, f: first_op(m).update(
        name="aten.zeros.default", args=[[1 << 40]], kwargs={"device": {"device": "host"}}
    ),
    "unknown kind": lambda m, f: first_op(m)["args"].append({"constant": "load"}),
    "too deeply": lambda m, f: first_op(m)["args"].append([[[[[1]]]]]),
    "malformed": lambda m, f: m.pop("finding"),
}


@pytest.mark.parametrize("complaint", HOSTILE)
def test_hostile_capsule_gets_one_clear_error(elsewhere, complaint):
    rewrite(elsewhere.folder / "capsule.zip", HOSTILE[complaint])
    ran = elsewhere.whynan("replay", "capsule.zip")
    assert (ran.status, ran.stdout, len(ran.stderr.splitlines())) == (2, "", 1), ran.stderr
    assert complaint in ran.stderr
    assert not (elsewhere.folder / "made.txt").exists()


def test_edited_manifest_is_noticed(elsewhere):
    rewrite(elsewhere.folder / "capsule.zip", lambda m, f: m["finding"].update(cause="hardware"), sign=False)
    assert "changed after it was saved" in elsewhere.whynan("replay", "capsule.zip").stderr


@pytest.mark.parametrize(("flags", "complaint"), [(["--device", "tpu9"], "no device"), (["--import", "nope"], "nope")])
def test_missing_device_or_plugin(elsewhere, flags, complaint):
    ran = elsewhere.whynan("replay", "capsule.zip", *flags)
    assert (ran.status, len(ran.stderr.splitlines())) == (2, 1)
    assert complaint in ran.stderr


@settings(derandomize=True, max_examples=200, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_damaged_bytes_never_give_other_contents(saved, tmp_path, place, mask):
    content = bytearray((saved / "capsule.zip").read_bytes())
    at = int(place * len(content))
    content[at] ^= mask
    (tmp_path / "damaged.zip").write_bytes(content if mask else content[:at])
    try:
        opened = archive.read(str(tmp_path / "damaged.zip"))
    except (archive.CapsuleError, OSError):
        return
    assert opened == archive.read(str(saved / "capsule.zip"))
