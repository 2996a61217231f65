"""Each rank's peak memory during a diagnosis under FSDP2, beside that of its training.

python benchmarks/sharded_memory.py [RANKS ...]
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

WIDTH, BLOCKS, BAD_STEP = 1024, 8, 3


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def work(rank, size):
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=size)
    mesh, idle = dist.device_mesh.init_device_mesh("cpu", (size,)), peak()
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)) for _ in range(BLOCKS))
    model = fully_shard(nn.Sequential(*(fully_shard(block, mesh=mesh) for block in blocks)), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    for step in range(BAD_STEP + 1):
        training = peak()
        # The derivative of the root is NaN on one rank, so every experiment needs a backward pass too.
        (model(torch.randn(16, WIDTH)) * ((rank, step) != (1, BAD_STEP))).square().sum().sqrt().backward()
        optimizer.step()
        optimizer.zero_grad()
    os.write(1, json.dumps([rank, idle, training, peak()]).encode() + b"\n")
    dist.barrier()
    dist.destroy_process_group()


def run(size, *prefix):
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "MALLOC_MMAP_THRESHOLD_": "1048576",
    }
    with tempfile.TemporaryDirectory() as folder:
        command = [*prefix, sys.executable, Path(__file__).resolve(), "--train", str(size)]
        printed = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout
        report = Path(folder, "whynan-out/report.json")
        return sorted(map(json.loads, printed.splitlines())), prefix and json.loads(report.read_text())["finding"]


def main(*sizes):
    for size in map(int, sizes or (2, 4)):
        plain, _ = run(size)
        watched, found = run(size, sys.executable, "-m", "whynan", "run", "--no-stop", "--")
        print(f"{size} ranks: {found['cause']} ({found['confidence']}), {found['op']} on rank {found['rank']}")
        for (rank, _, _, unwatched), (_, idle, before, during) in zip(plain, watched, strict=True):
            print(
                f"  rank {rank}: {unwatched:.0f} MB unwatched, {before:.0f} MB watched, {during:.0f} MB with the"
                f" diagnosis ({during / unwatched:.2f}x); {idle:.0f} MB of each are the libraries"
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        import torch.multiprocessing

        torch.multiprocessing.start_processes(work, (int(sys.argv[2]),), int(sys.argv[2]), start_method="fork")
    else:
        main(*sys.argv[1:])
