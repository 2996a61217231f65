import torch
import torch.nn.functional as F
from toy_torch import mlp, train

model = mlp()


def loss_of(step, x, y):
    lengths = torch.full((8, 1), 4)
    lengths[1] = 0 if step == 4 else 2
    kept = x[:, 0] > -1
    kept[0], kept[1] = False, True
    return F.cross_entropy((model(x) / lengths)[kept], y[kept])  # guilty


train(model, loss_of)
