import torch
from toy_torch import mlp, train

model = mlp()


def loss_of(step, x, y):
    weights = torch.exp(model(x) + (100 if step == 7 else 0))  # guilty
    return -(weights[range(8), y] / weights.sum(1)).log().mean()


train(model, loss_of)
