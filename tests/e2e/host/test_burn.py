"""Both engines under the real command, on sound devices and on ones with injected faults."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest
from harness import ENVIRONMENT, environment_folder, machine

from whynan.probe.core.burn.verdict import label_of

BRIEFLY = ("burn", "--minutes", "0.005")
OPENCL_FAULT = """\
import collections, ctypes, sys
if any("whynan.burn.opencl" in word for word in sys.orig_argv):
    import numpy as np, pyopencl as cl
    from whynan.burn.opencl_rig import Rig
    counts, launch, download = collections.Counter(), Rig.launch, Rig.download
    def spoil(rig, buffer, word=0x7FC07FC0):
        cl.enqueue_copy(rig.queue, buffer, np.array([word], np.uint32), dst_offset=64)
    def faulty_launch(rig, name, items, buffer, *arguments, dtype="float32"):
        launch(rig, name, items, buffer, *arguments, dtype=dtype)
        counts[name, dtype] += 1
        calls = counts[name, dtype]
{}
    Rig.launch = faulty_launch
"""


def on_standin(job, fault="pass", *flags, **options):
    job.write(machine(fault, **options), "machine.py", prelude="")
    return job.whynan(*BRIEFLY, "--import", "machine", "--device", "npu", *flags)


@pytest.fixture
def pocl(monkeypatch):
    """A driver for the CPU. The one on PyPI cannot compile for recent processors."""
    monkeypatch.setitem(ENVIRONMENT, "OCL_ICD_VENDORS", str(environment_folder("pocl") / "etc/OpenCL/vendors"))


def on_opencl(job, fault="pass", **environment):
    job.write(OPENCL_FAULT.format(textwrap.indent(textwrap.dedent(fault), " " * 8)), "sitecustomize.py", prelude="")
    return job.whynan(*BRIEFLY, "--engine", "opencl", environment={"PYTHONPATH": str(job.folder), **environment})


def saved(job, name="burn.json"):
    (path,) = job.folder.glob(f"whynan-out/runs/*/{name}")
    return json.loads(path.read_text()) if name.endswith("json") else path.read_text()


def unsound(result):
    return {label_of(check): check["outcome"] for check in result["checks"] if check["outcome"] != "sound"}


def test_torch_passes_a_sound_device_that_rounds_otherwise_and_lacks_a_dtype(job):
    lacks = "if outputs and outputs[0].dtype == torch.float64: raise TypeError('no float64 here')"
    ran = on_standin(job, lacks, "--device", "cpu", "--json", rounding=True)
    result = json.loads(ran.stdout)
    assert (ran.status, result["format"], result["status"]) == (0, 1, "passed"), ran.stdout
    assert set(unsound(result).values()) == {"not_run"}
    assert all(label.startswith("float64") and label.endswith("npu:0") for label in unsound(result))
    assert {"copy from npu:0 to cpu", "copy from cpu to npu:0"} <= set(map(label_of, result["checks"]))
    assert result["not_proven"] and "0 wrong in" in ran.stderr


def test_torch_blames_the_stack_for_kernels_that_are_always_wrong(job):
    fault = """
        if name == "convolution" and outputs[0].dtype == torch.float16: outputs[0][0, 0, 0, 0] = math.nan
        if name == "mm" and outputs[0].dtype == torch.bfloat16: outputs[0][1, 1] += 1
        if name == "native_layer_norm" and outputs[0].dtype == torch.float32: outputs[0].mul_(1.01)
    """
    ran, result = on_standin(job, fault), saved(job)
    assert (ran.status, result["cause"]) == (86, "backend"), ran.stdout
    broken = ("float16 convolution", "bfloat16 matmul", "float32 layer norm")
    assert unsound(result) == {f"{name} on npu:0": "always_wrong" for name in broken}
    assert "got nan" in ran.stdout and "whynan env" in ran.stdout


def test_torch_blames_the_card_for_faults_that_come_and_go(job):
    fault = """
        if name == "mm" and outputs[0].shape == (256, 256) and outputs[0].dtype == torch.float32:
            counts["load"] += 1
            if counts["load"] == 2: outputs[0][3, 3] = math.nan
        if name == "bitwise_xor" and calls == 1: inputs[0][5] ^= 4
        if name == "transfer" and outputs[0].numel() == 1 << 18:
            counts["copies"] += 1
            if counts["copies"] == 2: outputs[0][9] = 0
    """
    ran, result = on_standin(job, fault), saved(job)
    assert (ran.status, result["cause"], result["confidence"]) == (86, "hardware", "likely"), ran.stdout
    broken = ("float32 sustained matmul", "memory patterns", "copy from the host")
    assert unsound(result) == {f"{name} on npu:0": "sometimes_wrong" for name in broken}
    claim = saved(job, "burn.txt")
    assert all(part in claim for part in ("card-0", result["started"], "torch", "got nan", "stock", "power", "slot"))


def test_torch_blames_the_link_for_copies_that_are_always_wrong(job):
    fault = """
        if name == "transfer" and outputs[0].numel() == 1 << 18: outputs[0].zero_()
    """
    ran, result = on_standin(job, fault, "--device", "cpu"), saved(job)
    assert (ran.status, result["cause"]) == (86, "distributed"), ran.stdout
    assert unsound(result) == dict.fromkeys(("copy from the host on npu:0", "copy from cpu to npu:0"), "always_wrong")


def test_opencl_passes_sound_devices_and_the_copies_between_them(job, pocl):
    ran, result = on_opencl(job, POCL_DEVICES="cpu cpu"), saved(job)
    assert (ran.status, unsound(result)) == (0, {}), ran.stdout
    assert "copy from opencl:1 to opencl:0" in ran.stdout and "does not prove" in ran.stdout


@pytest.mark.parametrize(("when", "outcome"), [("True", "always_wrong"), ("counts[key] == 2", "sometimes_wrong")])
def test_opencl_catches_faults_in_memory_arithmetic_and_copies(job, pocl, when, outcome):
    fault = f"""
        key = name, dtype, arguments[:2] if name == "write_words" else None, sys._getframe(2).f_code.co_name
        counts[key] += 1
        in_memory = name == "write_words" and arguments[0] == 0x55555555
        in_copy = key[3] == "copy_to_host"
        if (in_memory or in_copy or (name, dtype) == ("attention", "float16")) and {when}:
            spoil(rig, buffer)
    """
    ran, result = on_opencl(job, fault), saved(job)
    broken = ("memory patterns", "copy to the host", "float16 attention")
    assert (ran.status, unsound(result)) == (86, {f"{name} on opencl:0": outcome for name in broken}), ran.stdout


@pytest.mark.slow
def test_a_driver_that_cannot_compile_says_why(job, pocl):
    ran, result = on_opencl(job, POCL_EXTRA_BUILD_FLAGS="-Dget_global_id=no_such_function"), saved(job)
    assert result["status"] == "incomplete" and "could not compile the kernels: Error" in result["summary"], ran.stdout


def test_a_crash_keeps_what_was_done(job, pocl):
    ran, result = on_opencl(job, "if name == 'convolution': import os; os._exit(70)"), saved(job)
    assert (ran.status, result["cause"]) == (86, "unknown")
    assert "status 70 during float32 convolution" in result["summary"] and result["checks"][0]["runs"] == 1


def test_ctrl_c_reports_what_was_done(job, pocl):
    with job.start("burn", "--engine", "opencl", "--json", stdout=subprocess.PIPE, stderr=subprocess.PIPE) as burning:
        next(line for line in burning.stderr if "of 5:00" in line)
        burning.send_signal(signal.SIGINT)
        result = json.loads(burning.communicate(timeout=30)[0])
    assert (burning.returncode, result["status"], result["interrupted"]) == (130, "incomplete", True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--minutes", "nan"], "--minutes takes"),
        (["--engine", "opencl", "--device", "cuda:7"], "OpenCL has opencl:0"),
        (["--python", "no-such-python"], "Cannot start"),
    ],
)
def test_wrong_usage(job, pocl, words, message):
    ran = job.whynan("burn", *words)
    assert ran.status == 2 and message in ran.stderr and "Traceback" not in ran.stderr


def test_missing_pyopencl_says_what_to_install(job):
    code = "import sys; sys.modules['pyopencl'] = None; from whynan.cli import main; main()"
    ran = job.execute(sys.executable, "-c", code, "burn", "--engine", "opencl")
    assert ran.status == 2 and "whynan[opencl]" in ran.stderr


@pytest.mark.gpu
def test_a_real_card_passes_at_full_size(job, needs_cuda):
    ran, result = job.whynan("burn", "--minutes", "0.2"), saved(job)
    assert (ran.status, result["status"]) == (0, "passed"), ran.stdout
    assert "6144x6144" in ran.stdout and result["cards"][0]["device"] == "cuda:0"
