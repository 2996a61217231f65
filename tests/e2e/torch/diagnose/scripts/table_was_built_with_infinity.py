import torch
from toy_torch import mlp, train

model, kept = mlp(), torch.cumprod(1 - torch.linspace(0, 0.2, 50), 0)
weights = kept / (1 - kept)  # guilty


def loss_of(step, x, y):
    return (model(x).square().mean(1) * weights[torch.randint(49, (8,)) + (step < 3)]).mean()


train(model, loss_of, 100)
