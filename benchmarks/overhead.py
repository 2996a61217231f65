"""What watching costs a healthy run, beside the framework's own NaN check.

    python benchmarks/overhead.py [--rounds 3] [WORKLOAD ...]

Each round runs every way once, and the fastest round stands for a way. Memory is the training process's peak.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
# The script, the environment that has its framework, and its arguments.
WORKLOADS = {
    "tensorflow": ("tensorflow_cnn.py", ".venv-tf"),
    "tensorflow-2.3": ("tensorflow_cnn.py", ".venv-tf23"),
    "megengine": ("megengine_cnn.py", ".venv-mge"),
}


def measure(workload, way):
    script, environment, *arguments = WORKLOADS[workload]
    command = [HERE.parent / environment / "bin" / "python", HERE / "workloads" / script, way, *arguments]
    with tempfile.TemporaryDirectory() as folder:
        prefix = [sys.executable, "-m", "whynan", "run", "--"] if way == "whynan" else []
        options = {"cwd": folder, "env": {**os.environ, "OMP_NUM_THREADS": "1"}, "capture_output": True, "text": True}
        done = subprocess.run([*prefix, *command], **options)
        if done.returncode:
            sys.exit(done.stderr)
        result = json.loads(done.stdout.splitlines()[-1])
        if (
            prefix
            and json.loads(Path(folder, "whynan-out/report.json").read_text())["steps_watched"] != result["steps"]
        ):
            sys.exit(f"{workload}: whynan did not watch every step")
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    for workload in options.workloads or WORKLOADS:
        ways = ["plain", "whynan"] + ["peer"] * (not options.no_peer and "megengine" not in workload)
        rounds = [{way: measure(workload, way) for way in ways} for _ in range(options.rounds)]
        time, memory = ({way: min(each[way][key] for each in rounds) for way in ways} for key in ("seconds", "peak"))
        ratios = (
            f"{way} {time[way] / time['plain']:.3f}x, memory {memory[way] / memory['plain']:.3f}x" for way in ways[1:]
        )
        print(f"{workload}: {time['plain'] * 1000:.1f} ms a step; {'; '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
