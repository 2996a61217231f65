import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import X, mlp, train


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("spread", torch.ones(8))

    def forward(self, x):
        if self.training:
            self.spread.lerp_(x.std(0), 0.1)  # guilty
        return x if self.training else x / self.spread


model = nn.Sequential(Scale(), mlp())
train(model, lambda step, x, y: F.cross_entropy(model(x[: 1 if step == 4 else 8]), y[: 1 if step == 4 else 8]))
with torch.no_grad():
    model.eval()(X)
