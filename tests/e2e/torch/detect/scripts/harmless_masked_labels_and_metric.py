import math

import torch
import torch.nn.functional as F
from toy_torch import X, Y, mlp, train

model = mlp(1)


def loss_of(step, x, y):
    target, out = torch.where(y == 0, math.nan, x[:, 0]), model(x)[:, 0]
    print(out[y > 9].mean().item())
    return F.mse_loss(out[~target.isnan()], target[~target.isnan()])


train(model, loss_of)
print(model(X)[Y > 9].mean().item())
