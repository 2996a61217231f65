import math

import torch
import torch.nn.functional as F
from toy_torch import mlp, train

model, helper = mlp(), mlp()


def loss_of(step, x, y):
    with torch.no_grad():
        old = (helper(x).sum() * torch.ones(8, 1_100_000))[:, :8]
    values, old_id = x.numpy().copy(), id(old)
    values[5] = math.nan if step == 3 else 0
    del old
    fresh = [torch.from_numpy(values) for _ in range(200)]
    (x,) = [each for each in fresh if id(each) == old_id]
    return F.cross_entropy(model(x), y)  # guilty


train(model, loss_of)
