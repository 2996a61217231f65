"""What watching costs a MegEngine CNN: time per step and peak memory, plain and under `whynan run`.

Usage: python benchmarks/megengine_overhead.py PYTHON [ROUNDS], where PYTHON has MegEngine.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

TRAINING = """
import json, resource, sys, time
import megengine as mge
import megengine.functional as F
import megengine.module as M
import numpy as np
from megengine.autodiff import GradManager
from megengine.optimizer import Adam

np.random.seed(0)
mge.random.seed(0)
def block(before, after):
    return M.Sequential(M.Conv2d(before, after, 3, padding=1), M.BatchNorm2d(after), M.ReLU(), M.MaxPool2d(2))
body, head = M.Sequential(block(3, 16), block(16, 32), block(32, 64)), M.Sequential(M.Dropout(0.2), M.Linear(1024, 10))
weights = [*body.parameters(), *head.parameters()]
gm, optimizer = GradManager().attach(weights), Adam(weights, 1e-3)
seconds = []
for step in range(40):
    images, labels = np.random.rand(4, 3, 32, 32).astype("float32"), np.random.randint(10, size=4, dtype="int32")
    start = time.perf_counter()
    with gm:
        loss = F.nn.cross_entropy(head(F.flatten(body(mge.tensor(images)), 1)), mge.tensor(labels))
        gm.backward(loss)
    optimizer.step().clear_grad()
    loss.item()
    seconds.append(time.perf_counter() - start)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(json.dumps({"ms": 1000 * np.mean(seconds[5:]), "mb": peak, "loss": loss.item()}))
"""


def measure(command, folder):
    return json.loads(subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout)


def main(python, rounds="5"):
    plain = [str(Path(python).absolute()), "train.py"]
    commands = {"plain": plain, "watched": [sys.executable, "-m", "whynan", "run", "--", *plain]}
    results = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(TRAINING)
        for _ in range(int(rounds)):
            for name, command in commands.items():
                results[name].append(measure(command, folder))
        report = json.loads(Path(folder, "whynan-out", "report.json").read_text())
    if report["status"] != "healthy" or len({run["loss"] for runs in results.values() for run in runs}) != 1:
        sys.exit("The watched run was not watched to its end, or had another loss than the plain one.")
    best = {name: {unit: min(run[unit] for run in runs) for unit in ("ms", "mb")} for name, runs in results.items()}
    for name, figures in best.items():
        ratio = figures["ms"] / best["plain"]["ms"]
        print(f"{name:8} {figures['ms']:6.1f} ms a step  {ratio:.2f}x  peak {figures['mb']:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
