import math

import torch
import torch.nn.functional as F
from toy_torch import batch, mlp

model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(20):
    x, y = batch(step)
    loss = F.cross_entropy(model(x * (math.nan if step in (5, 10) else 1)), y)
    if loss.isnan() and step < 10:
        continue
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
