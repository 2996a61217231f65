"""What watching a healthy 2-rank DDP run costs, and how long merging the evidence of 1,024 ranks takes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WHYNAN = [sys.executable, "-m", "whynan"]
ROUNDS, RANKS = 3, 1024
TRAINING = """
import statistics, sys, time, torch
from torch import distributed, nn

def work(rank):
    distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    blocks = [(nn.Conv2d(c, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for c in (3, 32, 32)]
    layers = [*sum(blocks, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer, seconds = torch.optim.Adam(model.parameters()), []
    for _ in range(120):
        began = time.perf_counter()
        loss = nn.functional.cross_entropy(model(torch.randn(16, 3, 32, 32)), torch.randint(10, (16,)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - began)
    if rank == 0:
        print(statistics.median(seconds[20:]))
    distributed.destroy_process_group()

torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def step_seconds(folder: Path, launcher: list[str]) -> float:
    command = [*launcher, sys.executable, "train.py", str(folder / f"store-{time.monotonic_ns()}")]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return float(subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True).stdout)


def merge_seconds(folder: Path) -> float:
    """One real rank's evidence, with a full history, is copied to 128 machines of 8 ranks each."""
    sample = next(folder.glob("whynan-out/runs/*/*.evidence.json"))
    evidence = json.loads(sample.read_text())
    evidence["history"] = {name: values * 5 for name, values in evidence["history"].items()}
    for rank in range(RANKS):
        run = folder / f"machine-{rank // 8}" / "runs" / "run"
        run.mkdir(parents=True, exist_ok=True)
        (run / next(sample.parent.glob("job-*")).name).touch()
        evidence["rank"].update(rank=rank, size=RANKS)
        (run / f"{rank}.evidence.json").write_text(json.dumps(evidence))
    began = time.perf_counter()
    said = subprocess.check_output([*WHYNAN, "report", *folder.glob("machine-*")], text=True)
    assert f"on {RANKS:,} ranks" in said, said
    return time.perf_counter() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.py").write_text(TRAINING)
        pairs = [(step_seconds(folder, []), step_seconds(folder, [*WHYNAN, "run", "--"])) for _ in range(ROUNDS)]
        plain, watched = map(statistics.median, zip(*pairs, strict=True))
        print(f"2-rank DDP: {plain * 1000:.1f} ms a step, and {watched / plain:.3f}x that under whynan")
        print(f"merging {RANKS:,} ranks: {merge_seconds(folder):.1f} s")


if __name__ == "__main__":
    main()
