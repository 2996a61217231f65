import math

import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import train


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qk, self.out = nn.Linear(1, 4), nn.Linear(8, 3)

    def forward(self, x, shift):
        q = self.qk(x[..., None])
        scores = (q @ q.mT).masked_fill(torch.ones(8, 8).triu(1) > 0, -math.inf)
        scores = scores + torch.log(q.square().sum(-1, keepdim=True) + shift)  # guilty
        return self.out(scores.softmax(-1)[..., 0])


model = nn.ModuleDict({"attention": Attention()})
train(model, lambda step, x, y: F.cross_entropy(model.attention(x, 1 if step < 4 else -99), y))
