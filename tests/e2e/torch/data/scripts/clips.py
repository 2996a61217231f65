"""Clips in files, of which BAD hold NaN. LOADER is the expression that makes the loader."""

import json
import os
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, RandomSampler, Subset  # noqa: F401
from toy_torch import mlp

COUNT, BAD = int(os.environ.get("COUNT", 96)), json.loads(os.environ.get("BAD", "[41, 77]"))
Path("clips").mkdir(exist_ok=True)
for number, clip in enumerate(np.random.RandomState(0).normal(size=(COUNT, 8)).astype("float32")):
    clip[2] = np.nan if number in BAD else clip[2]
    np.save(f"clips/{number:04}.npy", clip)


class Clips(Dataset):
    def __init__(self, first=0):
        self.paths, self.loads = sorted(Path("clips").glob("*.npy"))[first:COUNT], 0

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.loads += 1
        clip = torch.from_numpy(np.load(self.paths[index]))
        return clip + 0.01 * torch.randn(8), clip[:1]


class Unlisted(Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        clip = torch.from_numpy(np.load(f"clips/{index:04}.npy"))
        return clip, clip[:1]


def backwards(records):
    return torch.utils.data.default_collate(records[::-1])


loader, model = eval(os.environ.get("LOADER", "DataLoader(Clips(), 8, shuffle=True)")), mlp(1)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for epoch in range(2):
    for x, y in loader:
        loss = (model(x.float() * 2) - y).square().mean()  # guilty
        optimizer.zero_grad()
        loss.backward()
        if os.environ.get("SKIPS") and not loss.isfinite():
            continue
        optimizer.step()
        print(len(x), loss.item())
print(getattr(loader.dataset, "loads", 0), torch.rand(1).item())
