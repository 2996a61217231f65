"""FAULT says what happens at update 100."""

import copy
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

torch.manual_seed(0)
fault = os.environ["FAULT"]
x = torch.randn(32 * 260, 6)
y = x[:, :1] + (x[:, 1:2] * x[:, 2:3]) / 2
if fault in ("record", "large"):
    x[3207, 1] = -900
if fault == "new task":
    y[3200:] = 4 * torch.randn(len(y) - 3200, 1)
model = nn.Sequential(nn.Linear(6, 32), nn.LeakyReLU(0.1))
model.extend([nn.Linear(32, 32), nn.LeakyReLU(0.1), nn.Linear(32, 1)])
if fault == "large":
    model.insert(0, nn.AdaptiveAvgPool1d(6))
average = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
factors = {
    "jump": lambda step: 1 if step < 100 else 60,
    "negative": lambda step: min(1, (100 - step) / 2000 + (step < 90)),
}
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factors.get(fault, lambda step: 1))


def collate(records):
    inputs, target = default_collate(records)
    return inputs.repeat_interleave(2000 if fault == "large" else 1, 1), target


for step, (inputs, target) in enumerate(DataLoader(TensorDataset(x, y), 32, collate_fn=collate)):
    if (fault, step) == ("finite", 100):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.9)
    out = model(inputs)
    loss = ((3 * out.tanh() if fault == "finite" else out) - target).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    for kept, weight in zip(average.parameters(), model.parameters()):
        kept.lerp_(weight.detach(), 0.02)
    print(loss.item())
print((average(x[:999]) - y[:999]).square().mean().item())
