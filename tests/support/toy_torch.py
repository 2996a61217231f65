# A small task that scripts import, or that goes before a script given as text.
import math
import random
import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
random.seed(0)
X = torch.randn(256, 8)
Y = X[:, :3].argmax(1)


def mlp(out=3):
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, out))


def batch(step, size=8):
    rows = torch.arange(step * size, (step + 1) * size) % len(X)
    return X[rows], Y[rows]


def train(model, loss_of, steps=12, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(steps):
        loss = loss_of(step, *batch(step))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item()!r}")
