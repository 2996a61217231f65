import math

import torch
import torch.nn.functional as F
from toy_torch import mlp, train

model = mlp()
frozen = {name: weight.detach().clone() for name, weight in model[0].named_parameters("0")}


def loss_of(step, x, y):
    frozen["0.bias"].numpy()[2] = math.nan if step == 5 else 0
    return F.cross_entropy(torch.func.functional_call(model, frozen, (x,)), y)  # guilty


train(model, loss_of)
