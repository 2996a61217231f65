import math

import torch
import torch.nn.functional as F
from toy_torch import X, batch, mlp

X[25, 0] = math.inf
model = mlp()
for step in range(8):
    x, y = batch(step)
    loss = F.cross_entropy(model(x), y)  # guilty
    if torch.isfinite(loss):
        loss.backward()
