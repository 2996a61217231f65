import math

import torch
import torch.nn.functional as F
from toy_torch import X, Y, mlp

model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(8):
    optimizer.zero_grad()
    F.cross_entropy(model(X), Y).backward()
    if step == 5:
        model[0].weight.grad.mul_(math.nan)
    optimizer.step()
    torch.save(model.state_dict(), "last.pt")
