import math

import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import train


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.register_buffer("best", torch.tensor(math.inf))
        self.forbidden = nn.Parameter(torch.tensor([0, 0, 0, -math.inf]))

    def forward(self, x):
        return super().forward(x) + self.forbidden


model = Masked()
train(model, lambda step, x, y: F.cross_entropy(model(x), y))
