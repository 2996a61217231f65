import torch
from toy_torch import mlp, train

model = mlp(1)


def loss_of(step, x, y):
    counts = torch.randint(1, 5, (8,))[torch.randperm(8)] - 5 * (step == 4) * (torch.arange(8) == 2)
    return (model(x)[:, 0] - counts.log()).square().mean()  # guilty


train(model, loss_of)
