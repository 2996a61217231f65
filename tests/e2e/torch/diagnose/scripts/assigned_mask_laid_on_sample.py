import math

import torch
from toy_torch import mlp, train

model = mlp()


def loss_of(step, x, y):
    padding = torch.zeros(8, 3, dtype=torch.bool)
    padding[2] = step == 3
    scores = model(x)
    scores[padding] = -math.inf
    return (scores.softmax(1) * x[:, :3]).mean()  # guilty


train(model, loss_of)
