"""A checkpoint holds a NaN."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
checkpoint = {"weight": torch.tensor([[0.5, float("nan"), 0.5, 0.5]]), "bias": torch.zeros(1)}
model.load_state_dict(checkpoint)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(20):
    x = torch.randn(32, 4)
    loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
