import math

import torch
import torch.nn.functional as F
from toy_torch import mlp, train

model, scale = mlp(), torch.ones(8, 1)


def loss_of(step, x, y):
    scale.data[2] = math.inf if step == 4 else 1
    scaled = x * scale
    scale.fill_(1)
    return F.cross_entropy(model(scaled), y)


train(model, loss_of)
