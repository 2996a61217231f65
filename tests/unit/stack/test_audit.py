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
]


def flagged(problems):
    return {problem["rule"] for problem in problems if problem["severity"] != "hint"}


@pytest.mark.parametrize(("text", "expected"), PASTES)
def test_pastes(text, expected):
    assert flagged(audit.audit_text(text)) == expected
    assert flagged(audit.audit_text(text.replace("\n", "\x1b[0m\r\n"))) == expected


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
