"""A simulated accelerator whose GELU kernel is wrong one time in seven. It needs PyTorch 2.13."""

import itertools
import sys
from pathlib import Path

import torch
from torch import nn

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
import standin

calls = itertools.count(1)


def fault(name, inputs, outputs):
    if name == "gelu" and next(calls) % 7 == 0:
        outputs[0].view(-1)[0] = float("nan")


device = standin.install(fault)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(20):
    x = torch.randn(32, 4).to(device)
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
