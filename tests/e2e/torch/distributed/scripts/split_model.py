"""A model that ENGINE splits among SIZE ranks. FAULT strikes at update 3, in the last rank's samples or shard."""

import contextlib
import datetime
import math
import os
import signal
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

ENGINE, FAULT, SIZE = os.environ["ENGINE"], os.environ.get("FAULT", ""), int(os.environ.get("SIZE", 2))
ACCUMULATE, UPDATES, CPU = int(os.environ.get("ACCUMULATE", 1)), int(os.environ.get("UPDATES", 8)), torch.device("cpu")
if "zero" in ENGINE:
    os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # else it compiles its shared-memory op


class Block(nn.Module):
    def __init__(self, is_faulty):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.is_faulty, self.strikes = is_faulty, False

    def forward(self, x):
        hidden = F.gelu(self.up(self.norm(x)))
        offset = torch.ones_like(hidden)
        if self.is_faulty and self.strikes:
            offset = offset + {"math": -9, "gradient": -1, "precision": 1.2e4}.get(FAULT, 0) * (hidden > 0.9)
        if FAULT == "precision":
            hidden = hidden * (offset.half() * 10).tanh() * (offset.half() * 8 / (offset * 8))  # precision
        elif FAULT == "gradient":
            hidden = (hidden.square() * offset + offset).sqrt()  # gradient
        else:
            hidden = (hidden + offset).log()  # math
        return x + self.down(hidden)


class Readings(torch.utils.data.Dataset):
    def __init__(self, count, bad):
        self.x = torch.randn(count, 8, generator=torch.Generator().manual_seed(1))
        self.y = self.x[:, :3].argmax(1)
        if FAULT == "data":
            self.x[bad, 0] = math.nan
        if FAULT == "replaced":
            self.x[bad], self.y[bad] = self.x[bad - 5], self.y[bad - 5]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def split(model, mesh):
    blocks = [each for each in model if isinstance(each, Block)]
    if "tp" in ENGINE:
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        for block in blocks:
            parallelize_module(block, mesh["model"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if "fsdp2" in ENGINE:
        from torch.distributed.fsdp import fully_shard

        for part in (*blocks, model):
            fully_shard(part, mesh=mesh["data"])
    if "fsdp1" in ENGINE:
        from torch.distributed.fsdp import FullyShardedDataParallel, wrap

        policy, is_original = wrap.ModuleWrapPolicy([Block]), "original" in ENGINE
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=CPU, use_orig_params=is_original)
    return model


def without_sync(model, is_last):
    if "fsdp2" in ENGINE:
        model.set_requires_gradient_sync(is_last)
    return model.no_sync() if "fsdp1" in ENGINE and not is_last else contextlib.nullcontext()


def work(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(SIZE))
    timeout = datetime.timedelta(seconds=float(os.environ.get("TIMEOUT", 120)))
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{os.getppid()}", timeout, SIZE, rank)
    sharers = 2 if "tp" in ENGINE or "pp" in ENGINE else 1
    mesh = init_device_mesh("cpu", (SIZE // sharers, sharers), mesh_dim_names=("data", "model"))
    replica, replicas, place = rank // sharers, SIZE // sharers, rank % sharers
    torch.manual_seed(0)
    is_faulty = replica == replicas - 1 and ("tp" not in ENGINE or place == 1)
    layers = [nn.Linear(8, 8), Block(False), Block(is_faulty), Block(False), nn.Linear(8, 3)]
    faulty = layers[2]
    if FAULT == "state":
        faulty.down.weight.data[-1, -1] = math.nan
    model = split(nn.Sequential(*(layers if "pp" not in ENGINE else layers[3:] if place else layers[:3])), mesh)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    if "zero" in ENGINE:
        stage = {"stage": int(ENGINE[-1]), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        sizes = {"train_micro_batch_size_per_gpu": 16, "gradient_accumulation_steps": ACCUMULATE}
        model = deepspeed.initialize(model=model, optimizer=optimizer, config={**sizes, "zero_optimization": stage})[0]
    if "pp" in ENGINE:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        stage = PipelineStage(model, place, 2, CPU, group=mesh["model"].get_group())
        schedule = Schedule1F1B(stage, 4, loss_fn=F.cross_entropy)
    each = 16 * ACCUMULATE * UPDATES
    data = Readings(each * replicas, bad=each * (replicas - 1) + 48 * ACCUMULATE + 5)
    batches = torch.utils.data.DataLoader(data, 16, sampler=range(each * replica, each * (replica + 1)))
    for step, (x, y) in enumerate(batches):
        faulty.strikes, is_last = step == 3 * ACCUMULATE, (step + 1) % ACCUMULATE == 0
        if faulty.strikes and rank == 0 and "TROUBLE" in os.environ:
            await_trouble(*os.environ["TROUBLE"].split())
        if "pp" in ENGINE:
            losses = []
            schedule.step(target=y, losses=losses) if place else schedule.step(x)
            loss = sum(losses, torch.zeros(()))
        else:
            with without_sync(model, is_last):
                loss = F.cross_entropy(model(x), y)  # data
                shown = loss.item()  # noqa: F841
                model.backward(loss) if "zero" in ENGINE else loss.backward()
        if "zero" in ENGINE:
            model.step()
        elif is_last:
            optimizer.step()
            optimizer.zero_grad()
        os.write(1, f"rank {rank} step {step} loss {loss.item()!r}\n".encode())
    dist.barrier()
    dist.destroy_process_group()


def await_trouble(what, count):
    """This rank dies, or stalls for a while, when it is about to join a collective of the diagnosis."""
    zeros, calls = torch.zeros, iter(range(int(count), -(10**9), -1))

    def troubled(*args, **kwargs):
        if "device" in kwargs and next(calls) == 0:
            os.kill(os.getpid(), signal.SIGKILL) if what == "dies" else time.sleep(6)
        return zeros(*args, **kwargs)

    torch.zeros = troubled


torch.multiprocessing.start_processes(work, nprocs=SIZE, start_method="fork")
