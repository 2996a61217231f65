import math

import torch
import torch.nn.functional as F
from toy_torch import X, mlp, train

X[45, 2] = math.nan
model, side = mlp().cuda(), torch.cuda.Stream()


def loss_of(step, x, y):
    with torch.cuda.stream(side):
        x, y = (each.pin_memory().cuda(non_blocking=True) for each in (x, y))
    torch.cuda.current_stream().wait_stream(side)
    return F.cross_entropy(model(x), y)


train(model, loss_of, optimizer=torch.optim.AdamW(model.parameters(), fused=True))
