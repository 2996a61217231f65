"""What watching costs a healthy run, beside the framework's own NaN check; and what a remedy costs.

    python benchmarks/overhead.py [--turns 40] [--device cuda] [WORKLOAD ...]

A shared machine's speed drifts by more than what is measured here. So the ways run side by side and take short
turns. The first figure is the median ratio between neighbouring turns. It is steady, and blind to a rare cost such as
a full garbage collection, so the ratio over all turns follows it. Memory is the training process's peak, on the device
that it trains on. `ppo` needs `pip install stable-baselines3`.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

HERE = Path(__file__).resolve().parent
WITH_PEER, ALONE, HEALING = ("plain", "whynan", "peer"), ("plain", "whynan"), ("by_hand", "healed")
LOOPS = ("table", "pictures", "sparse", "unrolled", "rollout")
# The ways, the environment that has the framework, the script and its arguments.
WORKLOADS = {
    **{name: (WITH_PEER, ".venv", "torch_models.py", name) for name in ("mlp", "wide", "cnn", "transformer")},
    **{name: (WITH_PEER, ".venv", "torch_loops.py", name) for name in LOOPS},
    **{name: (ALONE, ".venv", "torch_pretrained.py", name) for name in ("gpt2", "resnet50")},
    "ppo": (WITH_PEER, ".venv", "torch_ppo.py"),
    "ddp": (ALONE, ".venv", "torch_ddp.py"),
    "widen": (HEALING, ".venv", "torch_faulty.py", "widen"),
    "kernel": (HEALING, ".venv", "torch_faulty.py", "kernel"),
    "tensorflow": (WITH_PEER, ".venv-tf", "tensorflow_cnn.py"),
    "tensorflow-2.3": (WITH_PEER, ".venv-tf23", "tensorflow_cnn.py"),
    "jax": (WITH_PEER, ".venv-jax", "jax_mlp.py"),
    "megengine": (ALONE, ".venv-mge", "megengine_cnn.py"),
}
PREFIXES = {"whynan": ["run", "--"], "healed": ["run", "--heal", "--"]}
# By the luck of its heap's layout, glibc may hand memory back at every step. That costs more than any probe.
# A threshold for mmap would not do: it cannot exceed 32 MB, and a language model's tensors do.
STEADY = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}
_WARM_UP_TURNS = 4


def start(workload, way, folder):
    _, environment, script, *arguments = WORKLOADS[workload]
    prefix = [sys.executable, "-m", "whynan", *PREFIXES[way]] if way in PREFIXES else []
    python = sys.executable if environment == ".venv" else HERE.parent / environment / "bin" / "python"
    command = [*prefix, python, HERE / "workloads" / script, way, *arguments]
    folder.mkdir()
    with open(folder / "stderr", "w") as errors:
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        return subprocess.Popen(command, cwd=folder, env={**os.environ, **STEADY}, text=True, **streams)


def take_turn(process, folder):
    print(file=process.stdin, flush=True)
    line = next((line for line in process.stdout if line.startswith("{")), None)
    return json.loads(line) if line else sys.exit((folder / "stderr").read_text())


def mean_seconds(turns):
    """The first turn only tells at which step the second began."""
    seconds = sum(turn["seconds"] * (turn["steps"] - last["steps"]) for last, turn in pairwise(turns))
    return seconds / (turns[-1]["steps"] - turns[0]["steps"])


def measure(workload, turn_count):
    base, *others = ways = WORKLOADS[workload][0]
    with tempfile.TemporaryDirectory() as scratch:
        folders = {way: Path(scratch, way) for way in ways}
        with contextlib.ExitStack() as running:
            processes = {way: running.enter_context(start(workload, way, folders[way])) for way in ways}
            rounds = range(_WARM_UP_TURNS + turn_count)
            turns = [{way: take_turn(processes[way], folders[way]) for way in ways} for _ in rounds][_WARM_UP_TURNS:]
        report = json.loads((folders[others[0]] / "whynan-out/report.json").read_text())
    is_as_meant = report["status"] == "healthy" if base == "plain" else report["heal"]["steps_redone"] == 1
    if not is_as_meant or report["steps_watched"] < turns[-1][others[0]]["steps"]:
        sys.exit(f"{workload}: whynan did not watch every step, or the run was not as meant: {report['status']}")
    figures = [f"{statistics.median(turn[base]['seconds'] for turn in turns) * 1000:.1f} ms a step"]
    for way in others:
        time = statistics.median(turn[way]["seconds"] / turn[base]["seconds"] for turn in turns)
        overall = mean_seconds([turn[way] for turn in turns]) / mean_seconds([turn[base] for turn in turns])
        memory = turns[-1][way]["peak"] / turns[-1][base]["peak"]
        figures.append(f"{way} {time:.3f}x, over all turns {overall:.3f}x, memory {memory:.3f}x")
    return "; ".join(figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--turns", type=int, default=40)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for the PyTorch models")
    options = parser.parse_args()
    os.environ["BENCHMARK_DEVICE"] = options.device
    for name in options.workloads or WORKLOADS:
        print(f"{name}: {measure(name, options.turns)}", flush=True)
