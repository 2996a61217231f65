"""What following a loader's indices costs a healthy step, and a whole scan beside a bare pass of a DataLoader.

    python benchmarks/records.py step|scan [--files 100000] [--repeats 3]

`step` times the steps of one watched loop, with the probe's two hooks on the loader taken off for every other one.
`scan` times a whole bad step under --scan-all, its other experiments included. Its CPU time is that of the script and
the processes that load for it, and is the steadier figure on a shared machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

WHYNAN = [sys.executable, "-m", "whynan", "run"]
ONE_THREAD = {**os.environ, "OMP_NUM_THREADS": "1"}
SCRIPT = Path(__file__).resolve().parent / "workloads" / "torch_records.py"
_BAD_EVERY = 5000


def run(command, folder):
    ran = subprocess.run(command, cwd=folder, env=ONE_THREAD, capture_output=True, text=True)
    return json.loads(ran.stdout) if ran.stdout else sys.exit(ran.stderr)


def step(folder, options):
    for workers in (0, 2):
        turns = run([*WHYNAN, "--", sys.executable, SCRIPT, "step", str(workers)], folder)
        added = statistics.median(hooked - bare for hooked, bare in turns) * 1e6
        whole = statistics.median(bare for _, bare in turns) * 1e6
        print(f"{workers} workers: {added:.0f} µs of CPU time added to a watched step of {whole:.0f} µs")


def scan(folder, options):
    clip, workers = np.ones(256, "float32"), len(os.sched_getaffinity(0))
    for number in range(options.files):
        clip[7] = 1 if number % _BAD_EVERY else np.nan
        np.save(f"{folder}/{number:06}.npy", clip)
    script, times = [sys.executable, SCRIPT], {"pass": [], "scan": []}
    for _ in range(options.repeats):
        times["pass"].append(run([*script, "pass", str(workers)], folder))
        times["scan"].append(run([*WHYNAN, "--scan-all", "--no-stop", "--", *script, "bad", str(workers)], folder))
        found = json.loads(Path(folder, "whynan-out/report.json").read_text())["finding"]["scan"]
        assert found["complete"] and len(found["records"]) == len(range(0, options.files, _BAD_EVERY)), found
    for at, clock in enumerate(("wall", "CPU")):
        bare, whole = (statistics.median(each[at] for each in times[way]) for way in ("pass", "scan"))
        print(f"{clock}, {workers} processes: pass {bare:.1f} s, bad step and scan {whole:.1f} s, {whole / bare:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("step", "scan"))
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"step": step, "scan": scan}[options.what](folder, options)
