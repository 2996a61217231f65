"""The derivative of sqrt is infinite at 0, and each point is at distance 0 from itself."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(20):
    points = model(torch.randn(8, 4))
    squared = (points[:, None] - points[None]).square().sum(-1)
    loss = (torch.sqrt(squared) - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
