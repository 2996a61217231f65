import math

import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import mlp, train

model = nn.Sequential(nn.BatchNorm1d(8), mlp())


def loss_of(step, x, y):
    if step == 3:
        with torch.no_grad():
            model(x * math.nan)
    return F.cross_entropy(model(x), y)  # guilty


train(model, loss_of)
