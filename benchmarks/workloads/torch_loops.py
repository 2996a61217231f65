"""Loops that do much small work outside the model, or use little of a large one."""

import sys
from itertools import count

import timing
import torch
from torch import nn
from torch.distributions import Categorical
from torch.utils.data import DataLoader, Dataset, TensorDataset

torch.manual_seed(0)
torch.autograd.set_detect_anomaly(timing.WAY == "peer")


class Pictures(Dataset):
    """Converted, flipped and normalised one at a time."""

    pixels, middle = torch.randint(256, (4096, 32, 32, 3), dtype=torch.uint8), torch.full((3,), 0.5)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        picture = self.pixels[index].permute(2, 0, 1).contiguous().float().div(255)
        picture = picture.flip(-1) if torch.rand(1) < 0.5 else picture
        return (picture - self.middle.view(3, 1, 1)) / 0.25, index % 10


def mlp(inputs, width):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))


def classify(model, loader):
    while True:
        for inputs, labels in loader:
            yield nn.functional.cross_entropy(model(inputs.to(timing.DEVICE)), labels.to(timing.DEVICE))


def table():
    model, rows = mlp(64, 256), TensorDataset(torch.randn(8192, 64), torch.randint(10, (8192,)))
    return model, classify(model, DataLoader(rows, 128, shuffle=True))


def pictures():
    stages = [(nn.Conv2d(*channels, 5), nn.ReLU(), nn.MaxPool2d(2)) for channels in ((3, 6), (6, 16))]
    model = nn.Sequential(*stages[0], *stages[1], nn.Flatten(), mlp(400, 120))
    return model, classify(model, DataLoader(Pictures(), 64, shuffle=True))


def rollout():
    """A policy acts 64 times for each update."""
    model = mlp(8, 64)

    def losses():
        while True:
            seen = [torch.tensor([moment / 64] * 8, device=timing.DEVICE) for moment in range(64)]
            with torch.no_grad():
                actions = [Categorical(logits=model(each)).sample().item() for each in seen]
            taken = torch.tensor(actions, device=timing.DEVICE)
            yield -Categorical(logits=model(torch.stack(seen))).log_prob(taken).mean()

    return model, losses()


def unrolled():
    """The loop over 50 moments is the script's own, outside any module."""
    model = nn.ModuleList([nn.LSTMCell(64, 128), nn.Linear(128, 10)])
    inputs, labels = torch.randn(50, 32, 64, device=timing.DEVICE), torch.randint(10, (50, 32), device=timing.DEVICE)

    def losses():
        while True:
            state, loss = None, 0
            for moment, label in zip(inputs, labels, strict=True):
                state = model[0](moment, state)
                loss = loss + nn.functional.cross_entropy(model[1](state[0]), label)
            yield loss

    return model, losses()


def sparse():
    """Each step moves 1,024 rows of a million."""
    model = nn.Embedding(1_000_000, 64, sparse=True)
    return model, (model(torch.randint(1_000_000, (1024,), device=timing.DEVICE)).square().mean() for _ in count())


model, losses = {each.__name__: each for each in (table, pictures, rollout, unrolled, sparse)}[sys.argv[2]]()
rule = torch.optim.SparseAdam if sys.argv[2] == "sparse" else torch.optim.AdamW
optimizer = rule(model.to(timing.DEVICE).parameters(), 1e-5)


def step():
    loss = next(losses)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


timing.run(step)
