import math

import torch
import torch.nn.functional as F
from toy_torch import mlp, train

teacher, model = mlp(), mlp()


def loss_of(step, x, y):
    x = torch.from_numpy(x.numpy().copy())
    x.numpy()[5, 0] = math.nan if step == 3 else 0
    out = model(x)  # guilty
    with torch.no_grad():
        target = F.dropout(teacher(x))
    return (out - target).square().mean()


train(model, loss_of, 5)
