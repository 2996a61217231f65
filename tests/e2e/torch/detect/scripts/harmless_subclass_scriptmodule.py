import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import mlp, train


class Scripted(torch.jit.ScriptModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(8), mlp())

    @torch.jit.script_method
    def forward(self, x):
        return self.layers(x)


model = Scripted()
train(model, lambda step, x, y: F.cross_entropy(model(x), y), 3)
