import torch
from toy_torch import mlp, train

model = mlp(1)


def loss_of(step, x, y):
    x = x.clone().requires_grad_()
    energy = (model(x) * (step != 5)).abs().pow(1.5)  # guilty
    return torch.autograd.grad(energy.sum(), x, create_graph=True)[0].square().sum()


train(model, loss_of)
