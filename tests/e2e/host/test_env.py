"""The audit of pasted text and of this machine."""

import json
import shutil
import sys

import pytest

from whynan.stack import nvml

TENSORFLOW = "Successfully opened dynamic library libcudart.so.10.1\nname: GeForce RTX 3070 computeCapability: 8.6\n"
FAKE_NVML = """
#include <string.h>
int nvmlInitWithFlags(int flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, int size) { strcpy(text, "550.54.15"); return 0; }
int nvmlDeviceGetCount_v2(int *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(int index, void **card) { *card = card; return index ? 15 : 0; }
int nvmlDeviceGetName(void *card, char *text, int size) { strcpy(text, "NVIDIA A100"); return 0; }
int nvmlDeviceGetTotalEccErrors(void *card, int kind, int period, long long *n) { *n = kind && !period; return 0; }
int nvmlDeviceGetRemappedRows(void *card, int *a, int *b, int *pending, int *failed) { *pending = 1; return 0; }
int nvmlDeviceGetGpcClkVfOffset(void *card, int *offset) { *offset = 150; return 0; }
"""


def flagged(problems):
    return {problem["rule"] for problem in problems if problem["severity"] != "hint"}


def test_utf16(job):
    (job.folder / "paste").write_text(TENSORFLOW, encoding="utf-16")
    ran = job.whynan("env", "--json", "paste")
    assert (ran.status, flagged(json.loads(ran.stdout)["problems"])) == (86, {"card-newer-than-cuda"})


@pytest.mark.parametrize(("content", "message"), [(b"", "nothing"), (b"\0\1", "not a text"), (None, "Cannot read")])
def test_bad_files(job, content, message):
    if content is not None:
        (job.folder / "paste").write_bytes(content)
    ran = job.whynan("env", "paste")
    assert ran.status == 2 and message in ran.stderr


@pytest.mark.skipif(nvml.read_driver() != nvml.Driver(), reason="there is a driver")
def test_no_gpu_is_no_problem(job):
    ran = job.whynan("env")
    assert ran.status == 0 and "no NVIDIA driver" in ran.stdout


@pytest.mark.skipif(not shutil.which("gcc"), reason="no gcc")
def test_faults_through_nvml(job):
    job.execute("gcc", "-shared", "-fPIC", "-xc", "-", "-o", "libnvidia-ml.so.1", stdin=FAKE_NVML)
    ran = job.whynan("env", "--json", environment={"LD_LIBRARY_PATH": str(job.folder)})
    found = {problem["rule"] for problem in json.loads(ran.stdout)["problems"]}
    assert found >= {"ecc-uncorrected", "remap-pending", "overclock", "card-lost"}


OLD_CALLS = """
int nvmlDeviceGetCurrentClocksThrottleReasons(void *card, long long *reasons) { *reasons = 0x80; return STATUS; }
int nvmlDeviceGetTemperature(void *card, int sensor, int *degrees) { *degrees = 71; return STATUS; }
"""
NEW_CALLS = """
int nvmlDeviceGetCurrentClocksEventReasons(void *card, long long *reasons) { *reasons = 0x80; return 0; }
int nvmlDeviceGetTemperatureV(void *card, int *version_sensor_degrees) { version_sensor_degrees[2] = 71; return 0; }
"""


@pytest.mark.skipif(not shutil.which("gcc"), reason="no gcc")
@pytest.mark.parametrize(
    "calls", [OLD_CALLS.replace("STATUS", "0"), OLD_CALLS.replace("STATUS", "26") + NEW_CALLS], ids=["old", "cuda14"]
)
def test_heat_and_slowdowns_are_read_from_any_driver(job, calls):
    job.execute("gcc", "-shared", "-fPIC", "-xc", "-", "-o", "libnvidia-ml.so.1", stdin=FAKE_NVML + calls)
    read = "from whynan.stack import nvml; card = nvml.read_cards()[0]; print(card.temperature, *card.states)"
    ran = job.execute(sys.executable, "-c", read, environment={"LD_LIBRARY_PATH": str(job.folder)})
    assert {"71", "power_brake"} <= set(ran.stdout.split()), ran.stderr


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="no NVIDIA driver")
def test_real_nvml_agrees_with_nvidia_smi(job):
    listed = job.execute("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").stdout
    assert [card.name for card in nvml.read_cards()] == listed.splitlines()
