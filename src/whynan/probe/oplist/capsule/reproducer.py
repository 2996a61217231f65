"""A short script that runs the faulty op without whynan, for a bug report."""

from __future__ import annotations

from typing import Any

from ..base.nodes import Framework

_TEMPLATE = '''\
"""Runs {name} on the inputs that broke it. Needs {framework}, and capsule.zip in the same folder.

Usage: python reproduce.py [DEVICE]
"""

import sys
import zipfile
from pathlib import Path

import numpy as np
{definitions}

# Recorded with: {software}
DEVICE = sys.argv[1] if len(sys.argv) > 1 else {device!r}
ARCHIVE = zipfile.ZipFile(Path(__file__).with_name("capsule.zip"))
INPUTS = [
{inputs}
]


def show(label, result):
    sizes = np.abs(result[np.isfinite(result)])
    bad = result.size - sizes.size
    print(f"{{label}}: {{bad}} of {{result.size}} not finite, largest {{sizes.max(initial=0):.6g}}")


reference = run("cpu", INPUTS).astype("float64")
show("cpu", reference)
for attempt in range({attempts} if DEVICE != "cpu" else 0):
    result = run(DEVICE, INPUTS).astype("float64")
    if attempt == {attempts} - 1 or not np.allclose(result, reference, 0.1, 0.1, equal_nan=True):
        show(f"{{DEVICE}}, run {{attempt}}", result)
        break
'''


def script_for(framework: Framework, program: dict[str, Any], device: str, software: Any, is_flaky: bool) -> str:
    (op,) = program["ops"]
    inputs = [(program["memories"][view["memory"]], view["shape"]) for view in op["args"]]
    return _TEMPLATE.format(
        name=op["name"],
        framework=framework.name,
        definitions=framework.script_for(op["name"], op["kwargs"]),
        software=ascii(software),
        device=device,
        inputs="\n".join(
            f"    np.frombuffer(ARCHIVE.read({memory['array']!r}), {memory['dtype']!r}).reshape({shape}),"
            for memory, shape in inputs
        ),
        attempts=2000 if is_flaky else 1,
    )
