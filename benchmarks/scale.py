"""Diagnosing large models, long runs, and start-up.

python benchmarks/scale.py diagnosis|long|start

With BENCHMARK_DEVICE=cuda, the large models train on the GPU, and the memory is the GPU's.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WHYNAN = [sys.executable, "-m", "whynan"]
ONE_THREAD = {**os.environ, "OMP_NUM_THREADS": "1"}
LONG_RUN = """
import glob, os, resource, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
for step in range(1, 100_001):
    model(torch.randn(4, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step in (10_000, 100_000):
        size = sum(map(os.path.getsize, glob.glob("whynan-out/runs/*/*.json")))
        print(f"{step:,} steps: peak {resource.getrusage(0).ru_maxrss / 1024:.1f} MB, evidence {size / 1024:.0f} KB")
"""
START = """
import os, subprocess, sys, time
def best(environment):
    def once():
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", "pass"], env=environment)
        return time.perf_counter() - began
    return min(once() for _ in range(30))
bare = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
print(f"a Python with no framework starts {(best(os.environ) - best(bare)) * 1000:.1f} ms later")
"""


def diagnosis(folder):
    for model, phase in itertools.product(("gpt2", "resnet50"), ("forward", "backward")):
        script = Path(__file__).resolve().parent / "workloads" / "torch_pretrained.py"
        command = [*WHYNAN, "run", "--no-stop", "--", sys.executable, script, "faulty", model, phase]
        run = subprocess.run(command, cwd=folder, env=ONE_THREAD, capture_output=True)
        began, own_peak, peak = map(float, run.stdout.split())
        found = json.loads(Path(folder, "whynan-out/report.json").read_text())["finding"]
        tried = any(fix["verified"] for fix in found["fixes"])
        verdict = f"{found['cause']} ({found['confidence']}), {found['op']}, {'a' if tried else 'no'} verified fix"
        cost = f"after {time.time() - began:.0f} s, in {peak / own_peak:.2f}x the run's peak memory"
        print(f"{model}, {phase}: {verdict}, {cost}", flush=True)


def long(folder):
    subprocess.run([*WHYNAN, "run", "--", sys.executable, "-c", LONG_RUN], cwd=folder, env=ONE_THREAD, check=True)


def start(folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    subprocess.run([*WHYNAN, "run", "--", sys.executable, "-c", START], cwd=folder, env=environment, check=True)
    seconds = []
    for _ in range(10):
        began = time.perf_counter()
        subprocess.run([*WHYNAN, "--help"], env=environment, capture_output=True, check=True)
        seconds.append(time.perf_counter() - began)
    print(f"whynan --help takes {min(seconds):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"diagnosis": diagnosis, "long": long, "start": start}[sys.argv[1]](scratch)
