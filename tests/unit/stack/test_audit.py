"""The audit of pasted text and of this machine."""

import pytest

from whynan.stack import audit
from whynan.stack.rulebook import rules

SMI = """| NVIDIA-SMI {0}   Driver Version: {0}   CUDA Version: {1}     |
|   0  {2}  On   | 00000000:07:00.0 Off |                    {3} |
"""
COLLECT = "PyTorch version: {}\nCUDA used to build PyTorch: {}\nGPU 0: {}\nNvidia driver version: {}\n"
DARKNET = " CUDA-version: {} (11020), cuDNN: {}, GPU count: 1\n 0 : compute_capability = 860, cudnn_half = 0\n"
A100 = SMI.format("470.57.02", "11.4", "NVIDIA A100-SXM...", 0)
TENSORFLOW = "Successfully opened dynamic library libcudart.so.10.1\nname: GeForce RTX 3070 computeCapability: 8.6\n"
RECOVERY = "GPU 00000000:07:00.0\n    Product Name : NVIDIA L4\n    GPU Recovery Action : {}\n"
XID_154 = "NVRM: Xid (PCI:0000:05:00): 154, GPU recovery action changed from {} to {}\n"
NONE, RESET = "0x0 (None)", "0x1 (GPU Reset Required)"
PASCAL = COLLECT.format("2.6.0", "12.6", "NVIDIA GeForce GTX 1080 Ti", "560.35.03")
HEADER = "| NVIDIA-SMI 610.57.04   KMD Version: 610.57.04   CUDA UMD Version: 13.3 |\n"
PASTES = [
    (A100, set()),
    (A100 + "Cuda compilation tools, release 11.4, V11.4.120", set()),
    (COLLECT.format("1.12.1", "11.3", "NVIDIA GeForce RTX 4090", "535.54.03"), set()),
    (DARKNET.format(11010, "8.0.5"), set()),
    (DARKNET.format(11010, "7.6.5"), {"card-newer-than-cudnn"}),
    (TENSORFLOW, {"card-newer-than-cuda"}),
    (A100 + "torch    2.3.0+cu121", {"driver-under-floor"}),
    (A100 + "cudatoolkit    10.1.243    h6bb024c_0", {"card-newer-than-cuda"}),
    ("tensorflow==2.10.0\nCuda compilation tools, release 12.1, V12.1.66", {"tensorflow-other-cuda-major"}),
    (COLLECT.format("2.5.0", "12.4", "NVIDIA H100", "550.54.15"), {"cudnn-attention-default-hopper"}),
    (SMI.format("470.57.02", "11.4", "Tesla T4", 3), {"ecc-uncorrected"}),
    ("GPU 00000000:07:00.0\n  Remapped Rows\n    Pending    : Yes\n", {"remap-pending"}),
    ("name, driver_version\nTesla T4, 470.57.02\ntorch==2.3.0+cu121", {"driver-under-floor"}),
    ('"Name";"ecc.errors.uncorrected.volatile.total"\n"Tesla T4";"3"', {"ecc-uncorrected"}),
    ("NVRM: Xid (PCI:0000:05:00): 79, pid=1, GPU has fallen off the bus.", {"xid-off-the-bus"}),
    ("NVRM: Xid (PCI:0000:05:00): 31, pid=1", set()),
    ("name\tdriver_version\nTesla T4\t470.57.02\ntorch==2.3.0+cu121", {"driver-under-floor"}),
    ("$ nvidia-smi --query-gpu=name,gpu_recovery_action --format=csv,noheader\nNVIDIA L4, Reset", {"reset-required"}),
    (RECOVERY.format("None"), set()),
    (RECOVERY.format("N/A"), set()),
    (RECOVERY.format("Reset"), {"reset-required"}),
    (RECOVERY.format("Reboot"), {"reboot-required"}),
    (RECOVERY.format("Drain P2P"), {"drain-required"}),
    (RECOVERY.format("Drain and Reset"), {"drain-required"}),
    ("GPU Recovery Action : Reset\nGPU Recovery Action : Reset", {"reset-required"}),
    ("name, driver_version, pstate\nNVIDIA L4, 570.86.15, [GPU requires reset]", {"reset-in-message"}),
    (XID_154.format(NONE, RESET), {"xid-reset"}),
    (XID_154.format(NONE, "0x2 (Node Reboot Required)"), {"xid-reboot"}),
    (XID_154.format(NONE, "0x4 (Drain and Reset)"), {"xid-drain"}),
    (XID_154.format(NONE, RESET) + XID_154.format(RESET, NONE), set()),
    (PASCAL + "nvidia-cudnn-cu12==9.11.0.98", {"card-dropped-by-cudnn-9"}),
    (PASCAL + "nvidia-cudnn-cu12==9.10.2.21", set()),
    (PASCAL + "  - CuDNN 91.0.2", set()),
    (PASCAL + "  - CuDNN 91.2", {"card-dropped-by-cudnn-9"}),
    (COLLECT.format("2.6.0", "12.6", "Tesla T4", "560.35.03") + "nvidia-cudnn-cu12==9.11.0.98", set()),
    ("cuDNN version 91200 is not compatible with devices with SM < 7.5.", {"card-refused-by-cudnn"}),
    (HEADER + "Cuda compilation tools, release 13.4, V13.4.1", set()),
    (HEADER + "the provided PTX was compiled with an unsupported toolchain", {"ptx-refused"}),
]


def flagged(problems):
    return {problem["rule"] for problem in problems if problem["severity"] != "hint"}


@pytest.mark.parametrize(("text", "expected"), PASTES)
def test_pastes(text, expected):
    assert flagged(audit.audit_text(text)) == expected
    assert flagged(audit.audit_text(text.replace("\n", "\x1b[0m\r\n"))) == expected
    assert flagged(audit.audit_text(text.lower())) == flagged(audit.audit_text(text.upper())) == expected


@pytest.mark.parametrize(
    "text", [HEADER, "Driver Version : 610.57.04 [Deprecated; ...]\nCUDA Version : 13.3 [Deprecated; ...]"]
)
def test_the_header_from_driver_610(text):
    assert audit.report_on_text(text)["found"] == {"driver": "610.57.04", "driver's CUDA ceiling": "13.3"}


@pytest.mark.parametrize(
    ("software", "rule"),
    [
        ("Cuda compilation tools, release 13.9", "ceiling-under-minor"),
        ("torch==2.13.0+cu130\nCuda compilation tools, release 13.9", "ceiling-under-toolkit"),
    ],
)
def test_a_toolkit_ahead_of_the_driver_is_a_hint(software, rule):
    assert {problem["rule"]: problem["severity"] for problem in audit.audit_text(HEADER + software)}[rule] == "hint"


def test_every_rule_has_a_fix_and_a_source():
    assert all(rule.fix and rule.source.startswith("https://") for rule in rules().values())


@pytest.mark.parametrize("name", ["overclock", "driver-under-bundled", "card-newer-than-megengine"])
def test_unconfirmed_facts_are_hints(name):
    assert rules()[name].severity == "hint"


def test_a_kernel_bug_bears_only_on_its_operator():
    problems = audit.audit_text(COLLECT.format("2.5.0", "12.4", "NVIDIA H100", "550.54.15"))
    assert audit.bearing_on(problems, "backend", "scaled_dot_product_attention")
    assert audit.bearing_on(problems, "backend", None)
    assert not audit.bearing_on(problems, "backend", "log")
    assert not audit.bearing_on(problems, "divergence", None)


@pytest.mark.parametrize(
    "text",
    [
        "GPU 0: NVIDIA GeForce RTX 3090\nThe current PyTorch install supports CUDA capabilities sm_60 sm_70.",
        COLLECT.format("2.2.0.dev20231101", "12.1", "NVIDIA A100", "535.54.03"),
    ],
)
def test_builds_are_read_in_any_letter_case(text):
    plain, upper = ({problem["rule"] for problem in audit.audit_text(each)} for each in (text, text.upper()))
    assert plain == upper != set()
