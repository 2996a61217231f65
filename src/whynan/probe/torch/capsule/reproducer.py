"""A short script that runs the faulty op without whynan, for a bug report."""

from __future__ import annotations

from typing import Any

_TEMPLATE = '''\
"""Runs {name} on the inputs that broke it. Needs PyTorch, and capsule.zip in the same folder.

Usage: python reproduce.py [DEVICE]
"""

import sys
import zipfile
from pathlib import Path

import torch

# Recorded with: {software}
DEVICE = sys.argv[1] if len(sys.argv) > 1 else {device!r}
ARCHIVE = zipfile.ZipFile(Path(__file__).with_name("capsule.zip"))


def load(name, dtype, shape, strides, offset, device):
    content = bytearray(ARCHIVE.read(name))
    flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
    return flat.to(device).as_strided(shape, strides, offset)


def run(device, op=torch.ops.{name}):
    arguments = [
{arguments}
    ]
    result = op(*arguments, **{{{keywords}}})
    results = result if isinstance(result, (tuple, list)) else [result]
    return [each.cpu() for each in results if isinstance(each, torch.Tensor) and each.is_floating_point()]


def show(label, results):
    for each in results:
        largest = float(each.abs().nan_to_num(0, 0, 0).max()) if each.numel() else 0
        print(f"{{label}}: {{int((~each.isfinite()).sum())}} of {{each.numel()}} not finite, largest {{largest:.6g}}")


print("torch", torch.__version__)
{runs}
'''
_COMPILED = """show("eager", run(DEVICE))
show("compiled", run(DEVICE, torch.compile(lambda *args, **kwargs: torch.ops.{name}(*args, **kwargs))))"""
_REPEATED = """reference = run("cpu")
show("cpu", reference)
for attempt in range(2000):
    results = run(DEVICE)
    if not all(torch.allclose(a, b, 0.1, 0.1, equal_nan=True) for a, b in zip(results, reference)):
        show(f"{DEVICE}, run {attempt}", results)
        break
else:
    print(DEVICE, "agreed with the CPU in 2000 runs")"""
_ONCE = """for device in dict.fromkeys([DEVICE, "cpu"]):
    show(device, run(device))"""


def script_for(program: dict[str, Any], device: str, software: dict[str, str], compiled: bool, flaky: bool) -> str:
    def spell(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(spell, value))}]"
        if not isinstance(value, dict):
            return repr(value)
        if "memory" in value:
            memory = program["memories"][value["memory"]]
            layout = f"{value['shape']}, {value['strides']}, {value['offset']}"
            place = '"cpu"' if memory["on_host"] else "device"
            return f"load({memory['array']!r}, torch.{memory['dtype']}, {layout}, {place})"
        if "device" in value:
            return 'torch.device("cpu")' if value["device"] == "host" else "torch.device(device)"
        return f"float({value['number']!r})" if "number" in value else f"torch.{value['constant']}"

    (op,) = program["ops"]
    return _TEMPLATE.format(
        name=op["name"],
        software=ascii(software),
        device=device,
        arguments="\n".join(f"        {spell(argument)}," for argument in op["args"]),
        keywords=", ".join(f"{name!r}: {spell(value)}" for name, value in op["kwargs"].items()),
        runs=_COMPILED.format(name=op["name"]) if compiled else _REPEATED if flaky else _ONCE,
    )
