import math

import torch
from torch import nn
from toy_torch import mlp, train

model, transitions = mlp(), nn.Parameter(torch.randn(3, 3))
transitions.data[0, 1] = -math.inf  # guilty
optimizer = torch.optim.SGD([*model.parameters(), transitions], 0.01, weight_decay=0.1)
train(model, lambda step, x, y: (model(x)[:, :, None] + transitions).logsumexp((1, 2)).mean(), 3, optimizer)
