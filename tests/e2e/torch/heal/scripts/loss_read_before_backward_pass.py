import math

import torch.nn.functional as F
from toy_torch import mlp, train

model = mlp()


def loss_of(step, x, y):
    loss = F.cross_entropy(model(x * (math.nan if step == 3 else 1)), y)
    print(loss.item())
    return loss


train(model, loss_of)
