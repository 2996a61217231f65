"""Two pipeline stages, run as Megatron Core does: freed outputs, the engine called directly, and `main_grad`."""

import math
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.variable import Variable


class Root(nn.Module):
    def forward(self, x, floor):
        return x + (floor + 0 * x).sqrt()  # guilty


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.root = nn.Linear(6, 6), Root()

    def forward(self, x, floor):
        return self.root(self.linear(x), floor)


def move_to_main_grad(weight):
    weight.main_grad.add_(weight.grad)
    weight.grad = None


def work(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{os.getppid()}", world_size=2, rank=rank)
    torch.manual_seed(rank)
    stage = Stage()
    optimizer = torch.optim.SGD(stage.parameters(), 0.01)
    for weight in stage.parameters():
        weight.main_grad = torch.zeros_like(weight)
        weight.register_post_accumulate_grad_hook(move_to_main_grad)
    for step in range(5):
        floor = 0.0 if (rank, step) == (1, 3) else 1.0
        if rank == 0:
            output = stage(torch.randn(4, 6), floor)
            dist.send(output.detach(), 1)
            seed = torch.empty(4, 6, requires_grad=True)
            dist.recv(seed, 1)
        else:
            received = torch.empty(4, 6, requires_grad=True)
            dist.recv(received, 0)
            output, seed = stage(received, floor).square().mean(), torch.ones(1)
        output.data = torch.full((1,), math.nan)  # what `empty` may hold
        Variable._execution_engine.run_backward(
            tensors=(output,),
            grad_tensors=(seed,),
            keep_graph=False,
            create_graph=False,
            inputs=(),
            allow_unreachable=True,
            accumulate_grad=True,
        )
        if rank == 1:
            dist.send(received.grad, 0)
        for weight in stage.parameters():
            weight.grad = weight.main_grad
        optimizer.step()
        optimizer.zero_grad()
        for weight in stage.parameters():
            weight.main_grad.zero_()
    torch.ones(1, requires_grad=True).sum().backward()  # an ordinary pass, which must count once


torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
