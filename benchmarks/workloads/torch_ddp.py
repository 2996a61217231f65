"""Two ranks over gloo. Rank 0 takes the turns, and tells the other of each step."""

import os

import timing
import torch
import torch.distributed as dist
from torch_models import build, stepper

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
listening, telling = os.pipe()
rank = int(os.fork() == 0)
os.close(telling if rank else listening)
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", world_size=2, rank=rank)
model, inputs = build("transformer")
step = stepper(torch.nn.parallel.DistributedDataParallel(model), inputs)
if rank:
    while os.read(listening, 1):
        step()
else:
    timing.run(lambda: (os.write(telling, b"."), step()))
    os.close(telling)
dist.destroy_process_group()
