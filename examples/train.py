"""The tutorial's script: a classifier whose hand-written loss goes NaN once the model is sure of itself."""

import torch
from torch import nn

torch.manual_seed(0)
points = torch.randn(256, 2)
labels = (points.sum(1) > 0).float()
model = nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

for step in range(101):
    logits = model(points).squeeze(1)
    positive = labels * torch.log(torch.sigmoid(logits))
    negative = (1 - labels) * torch.log(1 - torch.sigmoid(logits))
    loss = -(positive + negative).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step} loss {loss.item():.3f}")
