import math
import random

import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import batch, mlp

model = nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.Dropout(0.2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(6):
    x, _ = batch(step)
    target = x[:, :3].clone()
    target[2, 1] = math.nan if step == 3 else 0
    loss = F.mse_loss(model(x), target)  # guilty
    optimizer.zero_grad()
    loss.backward()
    if loss.isfinite():
        optimizer.step()
    print(loss.item(), model[1].running_mean, model[1].bias.grad, torch.rand(1), random.random())
