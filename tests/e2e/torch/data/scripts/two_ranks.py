"""Both ranks meet a bad record at step 2, and rank 1 another later."""

import os

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from toy_torch import X, mlp

X.numpy()[[34, 37, 201], 1] = float("nan")


def work(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{os.getppid()}", rank=rank, world_size=2)
    rows = TensorDataset(X)
    model = torch.nn.parallel.DistributedDataParallel(mlp(1))
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for (x,) in DataLoader(rows, 8, sampler=DistributedSampler(rows, shuffle=False)):
        loss = model(x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    os.write(1, f"{len(losses)} {sum(losses) < 99} {sum(w.sum() for w in model.parameters()).item()}\n".encode())
    dist.destroy_process_group()


torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
