"""`train.py ENGINE RANKS` trains until a bad batch kills it, and is stopped at its save. With a third word, it loads.

Each run leaves the whole weights and moments that it has, in a file named after what it did.
"""

import datetime
import json
import math
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh

ENGINE, RANKS, LOADS = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
BAD_STEP, HITS_ONE_RANK = 3, "HITS_ONE_RANK" in os.environ


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(3, 5, 2), nn.LayerNorm(15)
        self.up, self.down = nn.Linear(15, 12), nn.Linear(12, 7)
        self.first, self.tied = nn.Linear(7, 7, bias=False), nn.Linear(7, 7, bias=False)
        self.tied.weight = self.first.weight
        self.norm.requires_grad_(False).weight.uniform_(1, 2)
        self.register_buffer("shift", torch.rand(7))

    def forward(self, x):
        if self.conv is not None:
            x = self.norm(self.conv(x).flatten(1))
        return x if self.up is None else self.tied(self.first(self.down(self.up(x).tanh()))) + self.shift


def fsdp2_and_tp(model):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    mesh = init_device_mesh("cpu", (RANKS // 2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, mesh["tp"], plan)
    return fully_shard(model, mesh=mesh["dp"]) if RANKS > 2 else model


def fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (RANKS,))
    fully_shard(model.up, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp1(model):
    from torch.distributed.fsdp import FullyShardedDataParallel

    options = {"device_id": torch.device("cpu"), "use_orig_params": ENGINE == "fsdp1-views"}
    model.norm = FullyShardedDataParallel(model.norm, **options)
    return FullyShardedDataParallel(model, **options)


def stage_of(model):
    from torch.distributed.pipelining import PipelineStage

    if dist.get_rank():
        model.conv = model.norm = None
    else:
        model.up = model.down = model.first = model.tied = model.shift = None
    return PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"))


def zero(model, optimizer):
    deepspeed.ops.__compatible_ops__.clear()  # else it compiles its shared-memory op
    options = {"stage": int(ENGINE[-1]), "stage3_param_persistence_threshold": 20, "reduce_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": options, "gradient_clipping": 0}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def whole_state(model, optimizer):
    if not ENGINE.startswith("zero"):
        weights, slots = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
        moments = {name: each["exp_avg"].clone() for name, each in slots["state"].items()}
        return {name: weight.clone() for name, weight in weights.items()}, moments
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for name, weight in trained.items():
        assert torch.equal(deepspeed.utils.safe_get_full_fp32_param(weight), weights[name]), name
    if ENGINE != "zero3":
        return weights, {(dist.get_rank(), at): each["exp_avg"] for at, each in enumerate(optimizer.state.values())}
    get = deepspeed.utils.safe_get_full_optimizer_state
    return weights, {} if LOADS else {name: get(weight, "exp_avg").clone() for name, weight in trained.items()}


def work(rank):
    if ENGINE != "plain":
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{os.getppid()}", TIMEOUT, RANKS, rank)
    torch.manual_seed(len(LOADS))
    model = Net()
    stage = stage_of(model) if ENGINE == "pipeline" else None
    model = {"fsdp2": fsdp2, "tp": fsdp2_and_tp, "fsdp1": fsdp1, "fsdp1-views": fsdp1}.get(ENGINE, lambda m: m)(model)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    shape = trained[0].shape if trained[0].numel() else (1,)  # a rank may have none of it
    groups = [trained[:2], trained[2:]] if ENGINE.startswith("zero") else [trained]
    optimizer = torch.optim.Adam([{"params": group} for group in groups], 0.01)
    engine = zero(model, optimizer) if ENGINE.startswith("zero") else None

    def leave(name):
        torch.save(whole_state(model, optimizer), f"{name}-{rank}.pt")

    if LOADS:
        with open("whynan-out/report.json") as file:
            lines = "\n".join(json.load(file)["rescue"]["load"])
        if stage is None:  # the stages keep the whole model's names
            lines = lines.replace("stage.submod", "model").replace("stage_{stage.stage_index}.", "")
        exec(lines, {**globals(), **locals()})
        return leave("loaded")
    if stage is not None:
        from torch.distributed.pipelining import ScheduleGPipe

        schedule = ScheduleGPipe(stage, 2, nn.functional.mse_loss)

    def train(step):
        x, y = torch.randn(4, 3, 4), torch.randn(4, 7)
        if step == (0 if HITS_ONE_RANK else BAD_STEP):
            leave("good")
        if step == BAD_STEP and engine is not None:  # it would skip the update of a bad batch
            for group in optimizer.param_groups:
                group["lr"] = math.inf
        elif step == BAD_STEP and not HITS_ONE_RANK:
            y[0] = math.nan
        if engine is not None:
            engine.backward(nn.functional.mse_loss(engine(x), y))
            return engine.step()
        optimizer.zero_grad()
        if stage is None:
            nn.functional.mse_loss(model(x), y).backward()
        else:
            schedule.step(target=y) if rank else schedule.step(x)
        if step == BAD_STEP and HITS_ONE_RANK and rank == 0:
            trained[0].grad.to_local().fill_(math.nan)
        return optimizer.step()

    if "NO_MEMORY" in os.environ:
        sys.modules["_whynan_probe.core.stop.rescue"].EMERGENCY_SHARE = 0
    try:
        for step in range(BAD_STEP + 1 + HITS_ONE_RANK):
            train(step)
        torch.save(torch.full(shape, math.nan), "checkpoint.pt")
    finally:
        if not HITS_ONE_RANK:
            leave("put-back")


TIMEOUT = datetime.timedelta(seconds=20)
if ENGINE.startswith("zero"):
    import deepspeed
if ENGINE == "plain":
    work(0)
else:
    torch.multiprocessing.start_processes(work, nprocs=RANKS, start_method="fork")
