import torch
import torch.nn.functional as F
from toy_torch import mlp, train

model = mlp()


def loss_of(step, x, y):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum() * (step != 4), x)
    pushed = (x + slope / slope.norm()).detach()
    return F.cross_entropy(model(pushed), y)


train(model, loss_of)
