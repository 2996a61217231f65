import math

import torch
from toy_torch import mlp, train

model = mlp(1)


def loss_of(step, x, y):
    target = x[:, :1].numpy().copy()
    target[3] = math.nan if step == 6 else 0
    target = torch.from_numpy(target)
    errors = (model(x) - target) ** 2  # guilty
    return torch.where(target.isnan(), 0, errors).mean()


train(model, loss_of)
