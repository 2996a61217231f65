import math

import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import train

model = nn.GRU(1, 3)


def loss_of(step, x, y):
    sequence = x.T[:5, :, None].numpy().copy()
    sequence[2, 6] = math.nan if step == 3 else 0
    return F.mse_loss(model(torch.from_numpy(sequence))[0], torch.ones(5, 8, 3))  # guilty


train(model, loss_of)
