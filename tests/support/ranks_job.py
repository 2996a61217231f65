"""Scripts for jobs of several ranks, over gloo on loopback."""

import socket
import textwrap

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
HEAD = """\
import contextlib, datetime, os, signal
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as DDP


def own_batch(step, rank):
    x, y = batch(step * 4 + rank)
    return x.clone(), y


def loop(rank, model, loss_of, steps=8, before_update=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        loss = loss_of(step, *own_batch(step, rank))
        optimizer.zero_grad()
        loss.backward()
        before_update()
        optimizer.step()
        say(rank, step, loss)


def say(rank, step, loss):
    os.write(1, f"rank {rank} step {step} loss {loss.item()!r}\\n".encode())


def work(rank):
"""
FORKED = """

def join_and_work(rank):
    timeout = datetime.timedelta(seconds={timeout})
    dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store-{{os.getppid()}}", timeout, {size}, rank)
    work(rank)
    dist.destroy_process_group()


torch.multiprocessing.start_processes(join_and_work, nprocs={size}, start_method="fork")
"""
LAUNCHED = """

dist.init_process_group("gloo")
work(dist.get_rank())
dist.destroy_process_group()
"""


def source_of(work, ending):
    return HEAD + textwrap.indent(textwrap.dedent(work), "    ") + ending


def forked(work, size=4, timeout=120):
    return source_of(work, FORKED.format(size=size, timeout=timeout))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def bad_sample(model="DDP(mlp())", rank=2, options=""):
    return f"""
        model = {model}
        def loss_of(step, x, y):
            if (rank, step) == ({rank}, 3):
                x = x.numpy().copy()
                x[5, 0] = math.nan
                x = torch.from_numpy(x)
            return F.cross_entropy(model(x), y)  # guilty
        loop(rank, model, loss_of{options})
    """
