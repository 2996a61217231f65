import math

import torch
from toy_torch import X, mlp, train

model, hidden = mlp(8), torch.ones(5, 5).triu().bool()


def loss_of(step, x, y):
    h = model(X[:40].view(8, 5, 8))
    return ((h @ h.mT).masked_fill(hidden, -math.inf).softmax(-1) @ h).square().mean()  # guilty


train(model, loss_of)
