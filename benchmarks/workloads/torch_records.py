"""The scripts of benchmarks/records.py. Each prints its times as JSON."""

import json
import os
import sys
import time
from itertools import islice

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler, TensorDataset, dataloader

way, workers = sys.argv[1], int(sys.argv[2])
model = torch.nn.Linear(256, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
TURNS = 500


class Clips(Dataset):
    def __init__(self):
        self.paths = sorted(name for name in os.listdir() if name.endswith(".npy"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return torch.from_numpy(np.load(self.paths[index])), 0.0


def train(batches):
    for x, y in batches:
        optimizer.zero_grad()
        (model(x.float())[:, 0] - y).square().mean().backward()
        optimizer.step()


def clocks():
    return np.array([time.perf_counter(), sum(os.times()[:4])])


def turn(methods):
    for name, method in methods.items():
        setattr(dataloader._BaseDataLoaderIter, name, method)
    began = time.thread_time()
    train(islice(batches, 1))
    return time.thread_time() - began


if way == "step":
    rows = TensorDataset(torch.randn(512, 256), torch.randn(512))
    # Workers load an even number of batches ahead, so a batch is drawn and delivered in turns of one kind.
    batches = iter(DataLoader(rows, 32, sampler=RandomSampler(rows, True, 1 << 20), num_workers=workers))
    hooks = {name: vars(dataloader._BaseDataLoaderIter)[name] for name in ("_next_index", "__next__")}
    originals = {name: hook.__wrapped__ for name, hook in hooks.items()}
    print(json.dumps([(turn(hooks), turn(originals)) for _ in range(TURNS)]))
else:
    loader, began = DataLoader(Clips(), 64, num_workers=workers), clocks()
    if way == "pass":
        for _ in loader:
            pass
    else:
        train(islice(loader, 1))
    print(json.dumps((clocks() - began).tolist()))
