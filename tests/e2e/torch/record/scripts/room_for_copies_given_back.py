import math

from torch import nn
from toy_torch import train


class Narrow(nn.Linear):
    def forward(self, wide):
        return super().forward(wide[:, :8].clone())


model = Narrow(8, 3)


def loss_of(step, x, y):
    wide = x.repeat(1, 60_000)
    loss = (model(wide) * (step != 9)).square().sum().sqrt()  # guilty
    wide.fill_(math.nan)
    return loss


train(model, loss_of)
