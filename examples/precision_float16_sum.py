"""A sum of squares passes 65,504, the largest float16."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(20):
    x = 10 * torch.randn(32, 64)
    error = (model(x) - x).half()
    loss = error.square().sum() / error.numel()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
