import torch
import torch.nn.functional as F
from toy_torch import mlp, train

model = mlp()


def loss_of(step, x, y):
    x = torch.zeros_like(x).requires_grad_()
    return F.cross_entropy(model(x.square().sqrt()), y)


train(model, loss_of)
