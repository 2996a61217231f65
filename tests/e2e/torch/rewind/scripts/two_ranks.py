import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from toy_torch import X, mlp


def work(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{os.getppid()}", rank=rank, world_size=2)
    if os.environ["ENGINE"] == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(mlp(1))
    else:
        model = fully_shard(mlp(1), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    is_bounded = os.environ["FAULT"] == "finite"
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    for step in range(180 if is_bounded else 120):
        optimizer.param_groups[0]["lr"] = 0.05 if step < 50 else 3.0
        x = X[rank::2][step % 4 :: 4]
        loss = ((4 * model(x).div(4).tanh() if is_bounded else model(x)) - x[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    os.write(1, f"{loss.item() < 0.1} {sum(w.sum() for w in model.parameters()).item()}\n".encode())
    dist.destroy_process_group()


torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
