import torch
from toy_torch import mlp, train

model = mlp().half()


def loss_of(step, x, y):
    out = model(x.half()) * (1e-4 if step == 2 else 1)
    return (out * torch.rsqrt(out.square().mean(1, keepdim=True) + 1e-12)).float()[:, 0].mean()  # guilty


train(model, loss_of, optimizer=torch.optim.SGD(model.parameters(), 1e-3))
